"""Stable Diffusion as optimum-onnx exports it, with its configs in place of a manifest."""

import datetime
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.manifest import (
    FORMAT_VERSION,
    GRAPH_FILE,
    IMPLIED_FIELDS,
    Conditioning,
    Defaults,
    FileRecord,
    LatentSpace,
    Manifest,
    Part,
    Recipe,
    Tokenization,
)
from ortdiffusion.onnxgraph import FLOAT16, reading
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.sampling import diffusers_configs
from ortdiffusion.runtime.sampling.diffusers_configs import SCHEDULER_FILE, read_sampling
from ortdiffusion.runtime.tokenizer import pad_id

MARKS = ("model_index.json", f"unet/{GRAPH_FILE}")
NEEDED_FILE = re.compile(
    rf"model_index\.json|{SCHEDULER_FILE}|tokenizer(_2)?/\w+\.(json|txt)"
    rf"|({'|'.join(IMPLIED_FIELDS)})/(config\.json|model\.onnx([._]data)?|weights\.pb)"
)
_PIPELINE = re.compile(
    r"(ORT|Onnx)?(StableDiffusion|LatentConsistencyModel)(XL)?(Img2Img|Inpaint)?Pipeline"
)
_CLIP_LENGTH = 77
# What diffusers and transformers give the keys that are read here, by how a part's name starts.
DEFAULTS: dict[str, dict[str, Any]] = {
    "text_encoder": {"hidden_size": 512, "num_hidden_layers": 12, "projection_dim": 512},
    "unet": {
        "block_out_channels": (320, 640, 1280, 1280),
        "cross_attention_dim": 1280,
        "in_channels": 4,
        "sample_size": None,
        "time_cond_proj_dim": None,
    },
    "vae": {"block_out_channels": (64,), "latent_channels": 4},
}


def read_optimum(folder: Path) -> Manifest:
    try:
        return _manifest(folder)
    except ModelError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        fault = f"a config lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise ModelError(
            f"Can't use {folder} as an export of optimum-onnx: {fault}. Copy or export it again."
        ) from error


def _manifest(folder: Path) -> Manifest:
    index = _read(folder / MARKS[0])
    if not (kind := _PIPELINE.fullmatch(index["_class_name"])):
        raise ModelError(
            f"{folder} is a {index['_class_name']}. Of optimum-onnx's exports, only those of "
            "Stable Diffusion 1.x, 2.x and XL run."
        )
    is_xl, is_refiner = bool(kind[3]), bool(index.get("requires_aesthetics_score"))
    encoders = ["text_encoder", "text_encoder_2"][is_refiner : 1 + is_xl]
    names = [*encoders, "unet", "vae_decoder"] + ["vae_encoder"] * (folder / "vae_encoder").is_dir()
    configs = {name: _config(folder, name) for name in names}
    parts = {name: _part(folder, name, configs) for name in names}
    paths = sorted(path for pattern in ("*", "*/*") for path in folder.glob(pattern))
    listed = {path.relative_to(folder).as_posix(): path for path in paths}
    modified = (folder / MARKS[1]).stat().st_mtime
    return Manifest(
        format_version=FORMAT_VERSION,
        family="sdxl" if is_xl else "sd",
        source="optimum-onnx",
        revision=None,
        created=datetime.datetime.fromtimestamp(modified, datetime.UTC).isoformat(),
        precision=parts["unet"].precision,
        target="portable",
        providers=list(PROVIDERS),
        parts=parts,
        files={name: _record(p) for name, p in listed.items() if NEEDED_FILE.fullmatch(name)},
        recipe=_recipe(folder, index, configs, encoders),
    )


def _recipe(
    folder: Path, index: dict[str, Any], configs: dict[str, Any], encoders: Collection[str]
) -> Recipe:
    unet, vae, is_xl = configs["unet"], configs["vae_decoder"], "text_encoder_2" in encoders
    is_refiner, embedded = "text_encoder" not in encoders, unet["time_cond_proj_dim"]
    channels, downscale = vae["latent_channels"], 2 ** (len(vae["block_out_channels"]) - 1)
    scheduler = _read(folder / SCHEDULER_FILE)
    if "_class_name" not in scheduler:
        scheduler["_class_name"] = index["scheduler"][-1]
    sampler, curve, training = read_sampling(scheduler | ({} if is_xl else {"steps_offset": 1}))
    steps = diffusers_configs.STEPS
    guidance = diffusers_configs.SDXL_GUIDANCE if is_xl else diffusers_configs.SD_GUIDANCE
    if sampler in diffusers_configs.FEW_STEP_SAMPLERS:
        steps, guidance = diffusers_configs.lcm_steps_and_guidance(bool(embedded))
    usual_side = diffusers_configs.SDXL_SIDE if is_xl else diffusers_configs.SD_SIDE
    size = unet["sample_size"] or usual_side
    height, width = (side * downscale for side in ((size, size) if isinstance(size, int) else size))
    is_inpainting = unet["in_channels"] != channels
    layers = configs.get("text_encoder", {}).get("num_hidden_layers")
    return Recipe(
        needs=[*encoders, "unet", "vae_decoder"] + ["vae_encoder"] * is_inpainting,
        is_refiner=is_refiner,
        # Tracing froze the UNet's branch for other sizes.
        side_multiple=downscale * 2 ** (len(unet["block_out_channels"]) - 1),
        defaults=Defaults(width, height, steps, guidance, sampler, curve),
        conditioning=Conditioning(
            zero_absent_negative=is_xl and index.get("force_zeros_for_empty_prompt", True),
            aesthetic_scores=diffusers_configs.AESTHETIC_SCORES if is_refiner else None,
            guidance_embedding_width=embedded,
            clip_layers_removed=diffusers_configs.clip_layers_removed(layers),
        ),
        latents=LatentSpace.of_vae(vae, channels, downscale),
        training=training,
        is_inpainting=is_inpainting,
    )


def _part(folder: Path, name: str, configs: dict[str, Any]) -> Part:
    interface, tokenization = {}, None
    if name == "unet":
        interface = {"encoder_hidden_states": configs[name]["cross_attention_dim"]}
        if second := configs.get("text_encoder_2"):
            interface["text_embeds"] = second["projection_dim"]
    elif name.startswith("text_encoder"):
        interface = {"width": configs[name]["hidden_size"]}
        own = name.replace("text_encoder", "tokenizer")
        tokenization = Tokenization(own, _CLIP_LENGTH, pad_id(folder / own))
    with reading(folder / name / GRAPH_FILE) as file:
        opset, output = file.opset, file.model.graph.output[0]
    is_half = output.type.tensor_type.elem_type == FLOAT16
    precision = "fp16" if is_half else "fp32"
    files = (p for p in (folder / name).iterdir() if NEEDED_FILE.fullmatch(f"{name}/{p.name}"))
    sizes = {precision: sum(path.stat().st_size for path in files)}
    more: dict[str, Any] = IMPLIED_FIELDS[name] | {"tokenization": tokenization}
    return Part("optimum-onnx", precision, "portable", opset, interface, sizes, **more)


def _record(path: Path) -> FileRecord:
    """Return a record from the file's size and time, since hashing would take long."""
    status = path.stat()
    return FileRecord(status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def _config(folder: Path, part: str) -> dict[str, Any]:
    defaults = next(values for start, values in DEFAULTS.items() if part.startswith(start))
    return defaults | _read(folder / part / "config.json")


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
