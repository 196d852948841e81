"""A UNet's ControlNet (Zhang et al. 2023): a residual for each skip connection, and the middle."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, Tensors, Values
from ortdiffusion.manifest import CONTROLNET, HINT_ENCODER
from ortdiffusion.onnxgraph import FLOAT
from ortdiffusion.runtime.model import Model, Stages, runs_in_stages
from ortdiffusion.runtime.models.family import AddOnRules, AddOnUse, Feed, Rows, Target, misfit

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import GraphEditor

_MAKES_SKIP = re.compile(r"conv_in|down_blocks\.\d+\.(resnets\.\d+\.conv2|downsamplers\.0\.conv)")
_READS_SKIP = re.compile(r"up_blocks\.\d+\.resnets\.\d+\.conv_shortcut")
_MIDDLE = "middle"
_SHARED_WIDTHS = ("encoder_hidden_states", "text_embeds", "time_ids")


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
        for reader in sorted(editor.sites.keys() & {each.reader for each in self.residuals}):
            site, padded = editor.sites[reader], []
            for each in (each for each in self.residuals if each.reader == reader):
                sides = (f"control.{side}_{each.level}" for side in ("height", "width"))
                shape: list[int | str] = ["control.batch", each.channels, *sides]
                inputs = [added.input(_input_name(n, each), shape) for n in range(self.count)]
                spare = site.shape[1] - each.channels
                before, after = (0, spare) if each.name == _MIDDLE else (spare, 0)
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


def _edit(model: Model, controlnets: Sequence[Model]) -> _AddResiduals:
    residuals, own = _residuals(model), model.manifest.parts[model.denoiser].interface
    for controlnet in controlnets:
        widths = controlnet.manifest.parts[CONTROLNET].interface
        if (width := widths["encoder_hidden_states"]) != own["encoder_hidden_states"]:
            reason = f"it reads prompts of {width} channels, not {own['encoder_hidden_states']}"
            raise misfit(model, controlnet, reason)
        outputs = {n: v for n, v in widths.items() if n == _MIDDLE or n.startswith("skip_")}
        if (
            outputs != {each.name: each.channels for each in residuals}
            or any(widths.get(name) != own.get(name) for name in _SHARED_WIDTHS)
            or widths["sample"] not in (own["sample"], model.recipe.latents.channels)
        ):
            raise misfit(model, controlnet, "their blocks differ")
    return _AddResiduals(residuals, len(controlnets))


def _attach(model: Model, uses: Sequence[AddOnUse], target: Target) -> Callable[[Rows], Feed]:
    hints, residuals = list(map(_encode_hint, uses)), _residuals(model)
    _, *sides = model.latent_shape(target.size)
    # A static UNet may take one row at a time, and only arrays on the host can be cut so.
    keep = not model.manifest.static

    def bind(rows: Rows) -> Feed:
        pairs = zip(uses, hints, strict=True)
        calls = [_bind(use.model, hint, rows, keep) for use, hint in pairs]

        @cache
        def zeros(residual: _Residual) -> Array:
            halved = (math.ceil(side / 2**residual.level) for side in sides)
            return np.zeros((len(rows.are_negative), residual.channels, *halved), np.float32)

        def feed(inputs: Tensors, scales: Sequence[float]) -> Values:
            values: Values = {}
            for number, (call, scale) in enumerate(zip(calls, scales, strict=True)):
                outputs = call(inputs, scale)
                for each in residuals:
                    values[_input_name(number, each)] = (
                        outputs[each.name] if outputs else zeros(each)
                    )
            return values

        return feed

    return bind


def _encode_hint(use: AddOnUse) -> Tensors:
    """Return the ControlNet's inputs that depend on its picture and its mode."""
    modes: Tensors = {}
    if use.mode is not None:
        count = use.model.manifest.parts[CONTROLNET].interface["control_type"]
        modes["control_type"] = np.eye(count, dtype=np.float32)[[use.mode]]
    pixels = (np.asarray(use.picture, np.float32) / 255).transpose(2, 0, 1)[None]
    return modes | use.model.run(HINT_ENCODER, {"image": pixels, **modes})


def _bind(
    controlnet: Model, hint: Tensors, rows: Rows, keep: bool
) -> Callable[[Tensors, float], Values]:
    """Return a function from a step's inputs and scale to the residuals, if there are any."""
    part, add_on = controlnet.manifest.parts[CONTROLNET], controlnet.manifest.add_on
    assert add_on is not None
    acts = np.array([[not (n and add_on.skips_negative)] for n in rows.are_negative], np.float32)
    run: Callable[[Tensors], Values]
    if runs_in_stages(part, controlnet.pool.provider):  # where one row serves both prompts
        run, batch = Stages(controlnet, CONTROLNET, rows.conditions | hint, keep), 1
    else:
        batch = len(acts)
        bound = rows.conditions | {name: each.repeat(batch, 0) for name, each in hint.items()}

        def run(inputs: Tensors) -> Values:
            return controlnet.run(CONTROLNET, inputs | bound, keep=keep)

    scaled = cache(acts.__mul__)  # the same array at each step, which a device may hold

    def call(inputs: Tensors, scale: float) -> Values:
        if not (scale and acts.any()):
            return {}
        # An inpainting UNet's input has the mask's channels too.
        step = inputs | {"sample": inputs["sample"][:, : part.interface["sample"]]}
        return run({n: v.repeat(batch, 0) for n, v in step.items()} | {"scale": scaled(scale)})

    return call


UNET_CONTROLNET = AddOnRules(_edit, _attach)
