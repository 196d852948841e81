"""An export beside diffusers, which loads the source by itself."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import diffusers
import torch
from PIL import Image, ImageChops, ImageDraw

from ortdiffusion.arrays import psnr
from ortdiffusion.errors import InputError
from ortdiffusion.export.models import FAMILIES
from ortdiffusion.export.reference.in_torch import pipeline_call, quiet_libraries
from ortdiffusion.export.sources.source import INDEX_FILE, Component, Source
from ortdiffusion.export.validate import EXPECTED_PSNR
from ortdiffusion.imaging.colour import on_white
from ortdiffusion.manifest import Manifest
from ortdiffusion.messages import warn
from ortdiffusion.request import Request
from ortdiffusion.runtime.engine.machine import free_host_memory, release_memory
from ortdiffusion.runtime.library import read_manifest
from ortdiffusion.runtime.pipeline import Pipeline

log = logging.getLogger(__name__)

_GAIN = 8
_CAPTION_HEIGHT = 18


class Comparison(NamedTuple):
    sheet: Image.Image
    psnr: float
    expected_psnr: float


def check_source(source: Source) -> None:
    """Raise unless diffusers can generate with the source, which is worth knowing early."""
    if INDEX_FILE not in source.files:
        raise InputError(
            f"{source.label} has no {INDEX_FILE}, so diffusers can't generate with it alone. "
            "Compare a whole model, and not an add-on or one network."
        )


def compare(source: Source, folder: Path, request: Request, provider: str) -> Comparison:
    manifest = read_manifest(folder)
    if manifest.kind != "text-to-image":
        raise InputError(
            f"The {manifest.title} {folder} can't generate from a prompt alone. Compare a "
            "text-to-image export."
        )
    for subject, changes in manifest.validation.alterations.items() if manifest.validation else ():
        warn(
            f"The export's {subject} isn't the source's as diffusers loads it, so the images may "
            f"differ: {'; '.join(changes)}."
        )
    log.info("Generating with the export")
    with Pipeline(folder, provider=provider) as pipeline:
        result = pipeline.generate(request)
    release_memory()
    needed = sum(part.weight_bytes.get("fp32", 0) for part in manifest.parts.values())
    precision = "fp32" if needed < free_host_memory() else "bf16"
    log.info("Generating with diffusers, in %s", precision)
    with quiet_libraries():
        theirs = _stock_image(source, manifest, result.request, precision)
    images = {"ortdiffusion": on_white(result.image), "diffusers": on_white(theirs)}
    difference = ImageChops.difference(*images.values())
    images[f"difference x {_GAIN}"] = difference.point(lambda level: level * _GAIN)
    expected = min(EXPECTED_PSNR[name] for name in (manifest.precision, precision))
    return Comparison(_side_by_side(images), psnr(result.image, theirs), expected)


def _stock_image(
    source: Source, manifest: Manifest, request: Request, precision: str
) -> Image.Image:
    folders = {"vae", *manifest.with_role("prompt", "step")}
    components = [Component(source, folder) for folder in sorted(folders)]
    for component in components:
        if not component.is_for_library:
            raise InputError(
                f"diffusers can't load the files of {component.label} as they are named. Compare "
                "with a folder that diffusers saved."
            )
        component.weight_files()
    family = next(family for family in FAMILIES if family.name == manifest.family)
    options = family.stock_options(source) | {"variant": components[0].loader_options()["variant"]}
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    pipeline = diffusers.DiffusionPipeline.from_pretrained(source.folder, dtype=dtype, **options)
    pipeline.set_progress_bar_config(disable=True)
    call = {"prompt": request.prompt} | pipeline_call(asdict(request))
    image: Image.Image = pipeline(**family.stock_call(pipeline, call, manifest)).images[0]
    return image


def _side_by_side(images: dict[str, Image.Image]) -> Image.Image:
    width, height = next(iter(images.values())).size
    sheet = Image.new("RGB", (width * len(images), height + _CAPTION_HEIGHT), "white")
    for place, (caption, image) in enumerate(images.items()):
        sheet.paste(image, (place * width, _CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((place * width + 4, 3), caption, fill="black")
    return sheet
