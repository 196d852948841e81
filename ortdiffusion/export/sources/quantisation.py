"""fp8 and int8 weights with their scales, and the names of the quantisations that can't be read."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.sources.tensors import StoredTensor

_SCALES = ("scale_weight", "weight_scale")
# These say how another engine rounds activations, or mark the file. They don't change a weight.
_BOOKKEEPING = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")
_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_PLAIN = ("float16", "bfloat16", "float32", "float64")
_INT8 = "int8_tensorwise"  # ComfyUI's, whose scales may be for each row too
# What its description of such a layer may say. Anything else might change the weight.
_INT8_DETAILS = {"format", "convrot", "convrot_groupsize", "per_row", "full_precision_matrix_mult"}
_ROTATED_GROUPS = (4, 16, 64, 256, 1024)
# A key that tells each, the more specific first.
_OTHER_FORMATS = {
    r"bitsandbytes__nf4$": "bitsandbytes' nf4",
    r"bitsandbytes__fp4$": "bitsandbytes' fp4",
    r"\.(absmax|SCB)$": "bitsandbytes",
    r"\.(weight_scale_2|weight_global_scale)$": "nvfp4",
    r"\.weight_scale_inv$": "fp8 with a scale for each block",
    r"\.wscales$": "SVDQuant",
    r"\.qweight$": "GPTQ or AWQ",
    r"\.weight\._data": "quanto",
    r"\.encoded_exponent$": "DFloat11",
    r"\.biases$": "MLX",
}


def unsupported_quantisation(label: object, name: str) -> ModelError:
    return ModelError(
        f"{label} is quantised with {name}, which can't be read. Use the model's fp16, bf16, fp8 "
        "or GGUF (Q4 to Q8) release; --precision can make the export small again."
    )


def check_config(label: str, config: Mapping[str, Any]) -> None:
    """Refuse a network that a library saved in a quantised form of its own."""
    if stated := config.get("quantization_config") or config.get("quantization"):
        details = stated if isinstance(stated, dict) else {}
        name = str(details.get("quant_method", stated))
        if details.get("load_in_4bit"):
            name += f" {details.get('bnb_4bit_quant_type', 'fp4')}"
        raise unsupported_quantisation(label, f"{name} (its config has a quantization_config)")


def check_is_float(label: str, tensor: StoredTensor) -> None:
    if tensor.dtype not in (*_PLAIN, *_FP8):
        raise unsupported_quantisation(label, f"{tensor.dtype} values (in {tensor.key})")


def check_scales_known(label: str, used: Iterable[StoredTensor], unexpected: Iterable[str]) -> None:
    """Refuse an unknown tensor in a quantised layer: without it the weight would be wrong."""
    layers = tuple(each.key.removesuffix("weight") for each in used if each.quantisation)
    for key in unexpected:
        if key.startswith(layers):
            raise unsupported_quantisation(label, f"an unknown method (it has {key})")


def with_scales(
    label: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """Fold each scale into its weight, for when that is read."""
    described = _described_layers(label, tensors, metadata)
    for details in described.values():
        _check_format(label, details)
    for mark, name in _OTHER_FORMATS.items():
        if any(re.search(mark, key) for key in tensors):
            raise unsupported_quantisation(label, name)
    result = {
        key: dataclasses.replace(tensor, quantisation="fp8") if tensor.dtype in _FP8 else tensor
        for key, tensor in tensors.items()
        if key.rpartition(".")[2] not in _BOOKKEEPING
    }
    for key, scale in tensors.items():
        layer, _, last = key.rpartition(".")
        if last in _SCALES and (weight := result.get(f"{layer}.weight")):
            result[weight.key] = _scaled(label, weight, scale, described.pop(layer, {}))
            del result[key]
    for layer, details in described.items():
        if details["format"] == _INT8 and f"{layer}.weight" in tensors:
            raise unsupported_quantisation(label, f"{_name_of(details)} with no scale (in {layer})")
    return result


def _name_of(details: Mapping[str, Any]) -> str:
    return f"{details['format']}{' and convrot' if details.get('convrot') else ''}"


def _check_format(label: str, details: Mapping[str, Any]) -> None:
    name = _name_of(details)
    if details["format"] != _INT8 and name not in _FP8:
        raise unsupported_quantisation(label, name)
    if details["format"] == _INT8 and (unknown := sorted(details.keys() - _INT8_DETAILS)):
        raise unsupported_quantisation(label, f"{name} and {unknown[0]}")


def _scaled(
    label: str, weight: StoredTensor, scale: StoredTensor, details: Mapping[str, Any]
) -> StoredTensor:
    if details.get("format") != _INT8:
        check_is_float(label, weight)
    elif weight.dtype != "int8":
        raise unsupported_quantisation(label, f"{_INT8} as {weight.dtype} (in {weight.key})")
    if scale.dtype not in _PLAIN:
        raise unsupported_quantisation(label, f"scales in {scale.dtype} (in {scale.key})")
    count = math.prod(scale.shape)
    if count != 1 and not count == scale.shape[0] == weight.shape[0]:
        raise unsupported_quantisation(label, f"a scale for each block (in {scale.key})")
    if weight.quantisation not in (None, "fp8"):
        raise unsupported_quantisation(label, f"a second scale (in {scale.key})")
    kind = f"scaled {'fp8' if weight.dtype in _FP8 else weight.dtype}"
    weight = dataclasses.replace(weight.times(scale), dtype="float32", quantisation=kind)
    return _rotated_back(label, weight, details) if details.get("convrot") else weight


def _rotated_back(label: str, weight: StoredTensor, details: Mapping[str, Any]) -> StoredTensor:
    """Undo convrot, which multiplies each group of inputs by a matrix that is its own inverse."""
    size = details.get("convrot_groupsize")
    if size not in _ROTATED_GROUPS or len(weight.shape) != 2 or weight.shape[1] % size:
        raise unsupported_quantisation(label, f"convrot in groups of {size} (in {weight.key})")

    def read_rows(rows: slice) -> torch.Tensor:
        values = weight.read_rows(rows)
        return (values.reshape(-1, int(size)) @ _regular_hadamard(size)).reshape(values.shape)

    return dataclasses.replace(weight, read_rows=read_rows, quantisation="int8 with convrot")


@functools.cache
def _regular_hadamard(size: int) -> torch.Tensor:
    smallest = 0.5 - torch.eye(4).flip(0)
    return smallest if size == len(smallest) else torch.kron(_regular_hadamard(size // 4), smallest)


def _described_layers(
    label: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Return ComfyUI's JSON for each layer, from the metadata or from a tensor of bytes."""
    try:
        stated = json.loads(metadata.get("_quantization_metadata", "{}"))
        layers = dict(stated.get("layers", {}).items())
        for key, tensor in tensors.items():
            if key.endswith(".comfy_quant"):
                layers[key.rpartition(".")[0]] = json.loads(bytes(tensor.read().byte().tolist()))
    except (ValueError, AttributeError) as error:
        cause = f"a format whose description is damaged ({first_line(error)})"
        raise unsupported_quantisation(label, cause) from error
    return {
        layer: {"format": None, **details} if isinstance(details, dict) else {"format": details}
        for layer, details in layers.items()
    }
