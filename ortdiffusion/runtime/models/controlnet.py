"""ControlNet (Zhang et al. 2023): control images and their settings, and a UNet's residuals."""

import copy
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, Size, Tensors, Values, to_unit_pixels
from ortdiffusion.errors import InputError, SetupError, about, install_command, suggestion
from ortdiffusion.imaging import ImageLike, read_image, read_map
from ortdiffusion.imaging.colour import laid_on
from ortdiffusion.imaging.masks import as_edge_map
from ortdiffusion.manifest import CONTROLNET, HINT_ENCODER
from ortdiffusion.messages import option, warn
from ortdiffusion.onnxgraph import FLOAT
from ortdiffusion.options import FIELDS, NONE
from ortdiffusion.request import Request, canny_thresholds
from ortdiffusion.runtime.model import Model, Stages, runs_in_stages
from ortdiffusion.runtime.models.family import AddOnGroup, AddOnUse, Rows, misfit
from ortdiffusion.runtime.source_image import SourceImage

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import GraphEditor

_SAME_SHAPE = 1.05  # an image that is stretched less than this goes unremarked
# A ControlNet's weights don't say what it follows, but its mode or its name often does.
_FOLLOWS_EDGES = re.compile(
    r"canny|line.?art|scribble|sketch|(?<![a-z])((soft|any)?edges?|hed|mlsd)(?![a-z])"
)
_FOLLOWS_PHOTO = re.compile(r"(?<![a-z])tile|paint|shuffle|blur")
_FOLLOWS_SHADES = re.compile(r"depth|normal|seg|pose|qr|bright|illum|colou?r|gr[ae]y")
_MAKES_SKIP = re.compile(r"conv_in|down_blocks\.\d+\.(resnets\.\d+\.conv2|downsamplers\.0\.conv)")
_READS_SKIP = re.compile(r"up_blocks\.\d+\.resnets\.\d+\.conv_shortcut")
_MIDDLE = "middle"
_SHARED_WIDTHS = ("encoder_hidden_states", "text_embeds", "time_ids")


@dataclass(frozen=True)
class Control(AddOnUse):
    mode: int | None  # of a union ControlNet
    thresholds: tuple[int, int] | None  # Canny's, if the image's edges are to be found
    start: float  # the shares of the steps that it acts between
    end: float


class ControlNets(AddOnGroup):
    """Any family's ControlNets: each with its control image, its mode and its span of steps."""

    field, image_field = "controlnet", "control_image"
    uses: Sequence[Control]
    model: Model  # these three are the pass's
    size: Size
    source: SourceImage | None

    @property
    def stays_on_device(self) -> bool:
        """Whether outputs stay where they were computed. A static denoiser's are cut or padded."""
        return not self.model.manifest.static

    def read(
        self, export: Model, image: ImageLike, scale: float, request: Request, number: int
    ) -> Control:
        mode = _setting(request, "control_mode", number)
        thresholds = canny_thresholds(_setting(request, "control_prep", number))
        start = _setting(request, "control_start", number)
        end = _setting(request, "control_end", number)
        if start >= end:
            raise InputError(
                f"{option('control_start')} is {start:g}, and must be below "
                f"{option('control_end')}, {end:g}. Change one of them.",
                field="control_start" if start else "control_end",
            )
        modes = export.manifest.add_on.modes if export.manifest.add_on else []
        mode = "canny" if modes and thresholds and mode == NONE else mode
        _check_mode(export.folder.name, mode, modes)
        follows = mode if modes else f"{export.folder.name} {export.manifest.source}".lower()
        image = read_image(image) if thresholds else _read_control_image(image, follows)
        mode_number = modes.index(mode) if modes else None
        return Control(export, image, scale, mode_number, thresholds, start, end)

    def for_pass(self, model: Model, size: Size, source: SourceImage | None) -> Self:
        group = copy.copy(self)
        group.model, group.size, group.source = model, size, source
        group.uses = [replace(use, image=_fitted(use, size, source)) for use in self.uses]
        return group

    def scales(self, steps: int) -> list[tuple[float, ...]]:
        return list(zip(*(_scales(use, steps) for use in self.uses), strict=True))

    def sizing_image(self) -> SourceImage | None:
        return SourceImage(self.uses[0].image, self.image_field) if self.uses else None


class UNetControlNets(ControlNets):
    """A UNet's ControlNets, which add a residual to each skip connection, and to the middle."""

    @staticmethod
    def edit(model: Model, exports: Sequence[Model]) -> "_AddResiduals":
        residuals, own = _residuals(model), model.manifest.parts[model.denoiser].interface
        for export in exports:
            widths = export.manifest.parts[CONTROLNET].interface
            if (width := widths["encoder_hidden_states"]) != own["encoder_hidden_states"]:
                reason = f"it reads prompts of {width} channels, not {own['encoder_hidden_states']}"
                raise misfit(model, export, reason)
            outputs = {n: v for n, v in widths.items() if n == _MIDDLE or n.startswith("skip_")}
            if (
                outputs != {residual.name: residual.channels for residual in residuals}
                or any(widths.get(name) != own.get(name) for name in _SHARED_WIDTHS)
                or widths["sample"] not in (own["sample"], model.recipe.latents.channels)
            ):
                raise misfit(model, export, "their blocks differ")
        return _AddResiduals(residuals, len(exports))

    def prepare(self) -> None:
        self._hints, self._residuals = list(map(_encode_hint, self.uses)), _residuals(self.model)

    def feed(self, rows: Rows, inputs: Tensors, scales: tuple[float, ...]) -> Values:
        values: Values = {}
        for number, export in enumerate(self.exports):
            if (row_scales := rows.once(_row_scales, export, scales[number])).any():
                run, batch = rows.once(self._bind, number)
                # An inpainting UNet's input has the mask's channels too.
                channels = export.manifest.parts[CONTROLNET].interface["sample"]
                step = inputs | {"sample": inputs["sample"][:, :channels]}
                step = {name: array.repeat(batch, 0) for name, array in step.items()}
                outputs = run(step | {"scale": row_scales})
            else:
                outputs = rows.once(self._zeros)
            values |= {_input_name(number, r): outputs[r.name] for r in self._residuals}
        return values

    def _bind(self, rows: Rows, number: int) -> tuple[Callable[[Tensors], Values], int]:
        """Return one ControlNet bound to these rows, and how many copies of a step it takes."""
        export, hint, keep = self.uses[number].export, self._hints[number], self.stays_on_device
        if runs_in_stages(export.manifest.parts[CONTROLNET], export.pool.provider):
            return Stages(export, CONTROLNET, rows.conditions | hint, keep), 1
        batch = len(rows.are_negative)
        bound = rows.conditions | {name: values.repeat(batch, 0) for name, values in hint.items()}
        return lambda inputs: export.run(CONTROLNET, inputs | bound, keep=keep), batch

    def _zeros(self, rows: Rows) -> Values:
        """Return the residuals of a ControlNet that doesn't act."""
        (_, *sides), zeros = self.model.latent_shape(self.size), {}
        for name, channels, level, _reader in self._residuals:
            halved = (math.ceil(side / 2**level) for side in sides)
            zeros[name] = np.zeros((len(rows.are_negative), channels, *halved), np.float32)
        return zeros


class _Residual(NamedTuple):
    name: str  # as the ControlNet's output
    channels: int
    level: int  # how often its sides have been halved
    reader: str  # the layer whose input joins the skip connection to the features from below


@dataclass(frozen=True)
class _AddResiduals:
    residuals: tuple[_Residual, ...]
    count: int  # of ControlNets

    def apply(self, editor: "GraphEditor") -> None:
        added, op = editor.added, editor.added.op
        for reader in sorted(editor.sites.keys() & {r.reader for r in self.residuals}):
            site, padded = editor.sites[reader], []
            for residual in (r for r in self.residuals if r.reader == reader):
                sides = (f"control.{side}_{residual.level}" for side in ("height", "width"))
                shape: list[int | str] = ["control.batch", residual.channels, *sides]
                inputs = [added.input(_input_name(n, residual), shape) for n in range(self.count)]
                spare = site.shape[1] - residual.channels
                before, after = (0, spare) if residual.name == _MIDDLE else (spare, 0)
                total = reduce(partial(op, "Add"), inputs)
                padded.append(op("Pad", total, [0, before, 0, 0, 0, after, 0, 0]))
            total = added.cast(reduce(partial(op, "Add"), padded), FLOAT, site.x_type)
            if site.channels_last:
                total = op("Transpose", total, perm=[0, 2, 3, 1])
            editor.add_to(site.x, total)


def _input_name(number: int, residual: _Residual) -> str:
    return f"control.{number}.{residual.name}"


def _residuals(model: Model) -> tuple[_Residual, ...]:
    """Return the places in the UNet that take a residual, from its layers."""
    layers = model.weights()[model.denoiser].layer_shapes()
    readers = list(filter(_READS_SKIP.fullmatch, layers))
    residuals, level = list[_Residual](), 0
    for maker, reader in zip(filter(_MAKES_SKIP.fullmatch, layers), readers[::-1], strict=False):
        level += "downsamplers" in maker
        residuals.append(_Residual(f"skip_{len(residuals)}", layers[maker][0], level, reader))
    return (*residuals, residuals[-1]._replace(name=_MIDDLE))


def _encode_hint(use: Control) -> Tensors:
    """Return the ControlNet's inputs that depend on its image and its mode."""
    modes: Tensors = {}
    if use.mode is not None:
        count = use.export.manifest.parts[CONTROLNET].interface["control_type"]
        modes["control_type"] = np.eye(count, dtype=np.float32)[[use.mode]]
    return modes | use.export.run(HINT_ENCODER, {"image": to_unit_pixels(use.image), **modes})


def _row_scales(rows: Rows, export: Model, scale: float) -> Array:
    skips = export.manifest.add_on and export.manifest.add_on.skips_negative
    return np.array([[0 if n and skips else scale] for n in rows.are_negative], np.float32)


def _scales(use: Control, steps: int) -> list[float]:
    """Return the scale at each step, which is 0 unless the step is wholly inside the span."""
    inside = [
        use.start <= index / steps and (index + 1) / steps <= use.end for index in range(steps)
    ]
    if not any(inside):
        raise InputError(
            f"From {use.start:g} to {use.end:g}, {use.export.folder.name} gets none of {steps} "
            f"steps. Use more steps, a lower {option('control_start')} or a higher "
            f"{option('control_end')}.",
            field="control_start" if use.start else "control_end",
        )
    return [use.scale if acts else 0.0 for acts in inside]


def _setting(request: Request, name: str, number: int) -> Any:
    """Return one ControlNet's value of an option. A single value serves all of them."""
    values = getattr(request, name) or (FIELDS[name].blank,)
    if len(values) not in (1, count := len(getattr(request, ControlNets.field))):
        raise InputError(
            f"{option(name)} has {len(values)} values, and {option('controlnet')} has {count}. "
            "Give one value for all of them, or one for each.",
            field=name,
        )
    return values[number % len(values)]


@about("control_mode")
def _check_mode(name: str, mode: str, modes: list[str]) -> None:
    if not modes and mode != NONE:
        raise InputError(
            f"{name} has no modes, so it lacks {mode!r}. Leave out {option('control_mode')}, or "
            f"among several ControlNets give it {NONE!r}."
        )
    if modes and mode == NONE:
        raise InputError(
            f"{name} is a union ControlNet, and must be told what its image shows. Add "
            f"{option('control_mode')} with one of: {', '.join(modes)}."
        )
    if modes and mode not in modes:
        raise InputError(f"{name} lacks the mode {mode!r}. {suggestion('', modes)}")


def _read_control_image(source: ImageLike, follows: str) -> Image.Image:
    """Read a control image for the ControlNet of this mode or name. Clear parts become black."""
    is_for_edges = bool(_FOLLOWS_EDGES.search(follows))
    if not is_for_edges and _FOLLOWS_PHOTO.search(follows):
        return laid_on("black", read_image(source, keeps_alpha=True))
    image = read_map(source)
    may_be_edges = is_for_edges or not _FOLLOWS_SHADES.search(follows)
    if may_be_edges and (edges := as_edge_map(image, is_for_edges)):
        warn("The control image has dark lines, so it is turned into white ones on black.")
        return edges
    return laid_on("black", image)


@about("control_image")
def _fitted(use: Control, size: Size, source: SourceImage | None) -> Image.Image:
    """Return the control image at a pass's size. It covers the source, and is cut to its region."""
    image, region = use.image, source.region if source else None
    whole = Size(*source.image.size) if source and region else size
    stretch = image.width * whole.height / (image.height * whole.width)
    if not 1 / _SAME_SHAPE <= stretch <= _SAME_SHAPE:
        warn(
            f"The control image is stretched from {image.width} x {image.height} to "
            f"{whole.width} x {whole.height}. Crop it to that shape."
        )
    image = image.resize(whole, Image.Resampling.LANCZOS)
    image = region.cut_from(image, size) if region else image
    image = _canny(image, use.thresholds) if use.thresholds else image
    if not np.ptp(np.asarray(image), (0, 1)).any():
        cause = "has no edges" if use.thresholds else "is one flat colour. Draw in white on black"
        warn(f"The control image gives the ControlNet nothing to follow: it {cause}.")
    return image


def _canny(image: Image.Image, thresholds: tuple[int, int]) -> Image.Image:
    try:
        import cv2
    except ImportError as error:
        raise SetupError(
            f"{option('control_prep', 'canny')} needs OpenCV. Run {install_command('canny')}.",
            field="control_prep",
        ) from error
    return Image.fromarray(cv2.Canny(np.asarray(image), *thresholds)).convert("RGB")
