"""fp8 weights with their scales, and the names of the quantisations that can't be read."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.sources.weights.tensors import StoredTensor

_SCALES = ("scale_weight", "weight_scale")
# These say how another engine rounds activations, or mark the file. They don't change a weight.
_BOOKKEEPING = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")
_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_PLAIN = ("float16", "bfloat16", "float32", "float64")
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
    for name in _stated_formats(label, tensors, metadata):
        if name not in _FP8:
            raise unsupported_quantisation(label, name)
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
            result[weight.key] = _scaled(label, weight, scale)
            del result[key]
    return result


def _scaled(label: str, weight: StoredTensor, scale: StoredTensor) -> StoredTensor:
    check_is_float(label, weight)
    if scale.dtype not in _PLAIN:
        raise unsupported_quantisation(label, f"scales in {scale.dtype} (in {scale.key})")
    count = math.prod(scale.shape)
    if count != 1 and not count == scale.shape[0] == weight.shape[0]:
        raise unsupported_quantisation(label, f"a scale for each block (in {scale.key})")
    if weight.quantisation not in (None, "fp8"):
        raise unsupported_quantisation(label, f"a second scale (in {scale.key})")
    kind = "fp8" if weight.dtype in _FP8 else weight.dtype
    return dataclasses.replace(weight.times(scale), quantisation=f"scaled {kind}")


def _stated_formats(
    label: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> Iterator[str]:
    """Yield each layer's format, from ComfyUI's JSON in the metadata or in a tensor of bytes."""
    try:
        stated = json.loads(metadata.get("_quantization_metadata", "{}"))
        layers = list(stated.get("layers", {}).values())
        for key, tensor in tensors.items():
            if key.endswith(".comfy_quant"):
                layers.append(json.loads(bytes(tensor.read().byte().tolist())))
    except (ValueError, AttributeError) as error:
        cause = f"a format whose description is damaged ({first_line(error)})"
        raise unsupported_quantisation(label, cause) from error
    for layer in layers:
        details = layer if isinstance(layer, dict) else {"format": layer}
        yield f"{details.get('format')}{' and convrot' if details.get('convrot') else ''}"
