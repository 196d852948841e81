"""Z-Image's ControlNet: a hint for some of the transformer's blocks, added to their results.

It has no embedders of its own. A step runs two excerpts of the transformer in turn with its graphs:
the embedders, its refiner, the transformer's refiners with its first hints, and its main layers.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import ClassVar

import numpy as np

from ortdiffusion.errors import ModelError
from ortdiffusion.manifest import CONTROLNET, GRAPH_FILE, HINT_ENCODER, VAE_ENCODER
from ortdiffusion.runtime.arrays import Array, Tensors, Values
from ortdiffusion.runtime.engine.graph_edits import GraphEditor
from ortdiffusion.runtime.families.add_on import AddOnRules, AddOnUse, Feed, Rows, Target, misfit
from ortdiffusion.runtime.model import vae
from ortdiffusion.runtime.model.graph_choice import runs_in_stages
from ortdiffusion.runtime.model.model import Model
from ortdiffusion.runtime.model.stages import FIRST, Stages
from ortdiffusion.runtime.results.images import to_pixels

_REFINER = "control_refiner"  # a part, which version 2.0 lacks
_CONTROL, _REFINED = "control.tokens", "control.refined"
_TOKENS, _TIME, _ANGLES = "transformer.tokens", "transformer.time", "transformer.angles"
_LAST_LAYER = ".feed_forward.w2"  # of a block
_TOKEN_MULTIPLE = 32  # that image and caption are each padded to


@dataclass(frozen=True)
class _AddHints:
    hints: tuple[tuple[str, str], ...]  # each new input, and the block that it follows
    batch: int

    def apply(self, editor: GraphEditor) -> None:
        added = editor.added
        for block in dict.fromkeys(block for _, block in self.hints):
            if site := editor.sites.get(block + _LAST_LAYER):  # or it is in another stage
                shape: list[int | str] = [self.batch, "control.length", site.shape[0]]
                inputs = [added.input(name, shape) for name, own in self.hints if own == block]
                editor.add_to(editor.made_by(block), reduce(partial(added.op, "Add"), inputs))


@dataclass(frozen=True)
class _Embedders:
    """Gives the image's tokens before the noise refiner."""

    name: ClassVar[str] = "embedders"

    def apply(self, editor: GraphEditor) -> None:
        time = editor.sites["noise_refiner.0.adaLN_modulation.0"].x
        editor.cut_to(_inputs_of(editor, "noise_refiner") | {_TIME: time})


@dataclass(frozen=True)
class _Refiners(_AddHints):
    """Gives the image's tokens and then the caption's, after both refiners."""

    name: ClassVar[str] = "refiners"

    def apply(self, editor: GraphEditor) -> None:
        super().apply(editor)
        editor.cut_to(_inputs_of(editor, "layers"))


def _inputs_of(editor: GraphEditor, blocks: str) -> dict[str, str]:
    return {_TOKENS: editor.read_by(f"{blocks}.0.attention_norm1"), _ANGLES: editor.read_by(blocks)}


def _blocks(names: Iterable[str], stack: str) -> list[str]:
    """Return the blocks of a stack that these layers are in, or that these hints are for."""
    found = (re.match(rf"{stack}\.\d+", name) for name in names)
    return list(dict.fromkeys(match[0] for match in found if match))


def _hinted(controlnet: Model, stack: str) -> list[str]:
    return _blocks(
        (n for part in controlnet.manifest.parts.values() for n in part.interface), stack
    )


def _batch(model: Model) -> int:
    return model.manifest.static.batch if model.manifest.static else 1


def _edit(model: Model, controlnets: Sequence[Model]) -> _AddHints:
    if not (model.folder / VAE_ENCODER).is_dir():
        raise ModelError(
            f"{model.folder} has no {VAE_ENCODER}, which reads a ControlNet's picture. "
            "Export the model again, or pack it without --text-only."
        )
    model.check_takes_adapters(model.denoiser)
    for controlnet in controlnets:
        if reason := _why_it_does_not_fit(model, controlnet):
            raise misfit(model, controlnet, reason)
    return _main_hints(model, controlnets)


def _main_hints(model: Model, controlnets: Sequence[Model]) -> _AddHints:
    blocks = enumerate(_hinted(each, "layers") for each in controlnets)
    hints = tuple((f"control.{number}.{block}", block) for number, own in blocks for block in own)
    return _AddHints(hints, _batch(model))


def _why_it_does_not_fit(model: Model, controlnet: Model) -> str | None:
    shapes, parts = model.weights()[model.denoiser].shapes(), controlnet.manifest.parts
    widths, hint = parts[CONTROLNET].interface, parts[HINT_ENCODER].interface
    width, channels = shapes[f"layers.0{_LAST_LAYER}.weight"][0], model.recipe.latents.channels
    (head,) = shapes.get("layers.0.attention.norm_q.weight", [widths[_ANGLES]])
    patch = model.manifest.parts[model.denoiser].interface["patch_size"]
    for what, own, wanted in (
        ("its width is", widths[_TOKENS], width),
        ("its heads have a width of", widths[_ANGLES], head),
        ("its patches have a side of", hint["patch_size"], patch),
    ):
        if own != wanted:
            return f"{what} {own}, not {wanted}"
    if hint["latents"] not in (channels, 2 * channels + 1):
        return f"it reads {hint['latents']} channels, not {channels} or {2 * channels + 1}"
    for block in ("noise_refiner.0", *_hinted(controlnet, "(noise_refiner|layers)")):
        if f"{block}{_LAST_LAYER}.weight" not in shapes:
            return f"it needs the block {block}, which the transformer lacks"
    return None


def _attach(model: Model, uses: Sequence[AddOnUse], target: Target) -> Callable[[Rows], Feed]:
    return partial(_Feed, model, [use.model for use in uses], _encode(model, uses, target))


def _encode(model: Model, uses: Sequence[AddOnUse], target: Target) -> list[Array]:
    """Return each picture's tokens. The VAE does all of its work first, so that it loads once."""

    @cache
    def inpainting_channels() -> Array:
        if target.masked is None:
            channels, *sides = model.latent_shape(target.size)
            return np.zeros((1, 1 + channels, *sides), np.float32)
        kept, step = ~target.masked.mask, model.recipe.latents.downscale
        source = vae.encode(model, to_pixels(target.masked.picture) * kept).mean
        return np.concatenate([kept[..., ::step, ::step], source], 1, dtype=np.float32)

    def latents_of(use: AddOnUse) -> Array:
        latents = vae.encode(model, to_pixels(use.picture)).mean
        if use.model.manifest.parts[HINT_ENCODER].interface["latents"] == latents.shape[1]:
            return latents
        return np.concatenate([latents, inpainting_channels()], 1)

    pairs = [(use.model, latents_of(use)) for use in uses]
    return [each.run(HINT_ENCODER, {"latents": latents})[_CONTROL] for each, latents in pairs]


class _Feed:
    """The ControlNets of a pass, bound to one prompt. Z-Image never takes two in a call."""

    def __init__(
        self, model: Model, controlnets: Sequence[Model], controls: Sequence[Array], rows: Rows
    ) -> None:
        self._model, self._controlnets, self._controls = model, controlnets, controls
        self._conditions, part = rows.conditions, model.denoiser
        self._stages = None
        if runs_in_stages(model.manifest.parts[part], model.pool.provider):
            self._stages = Stages(model, part, rows.conditions)
        # A static transformer's values are cut and padded here, so they come to the host.
        self._keep = not model.manifest.static

        _, image, width = controls[0].shape
        image, caption = _padded(image), _padded(rows.conditions["prompt_embeds"].shape[1])
        # Past a static caption's padding, its tokens are hidden from all others.
        self._visible = image + _padded(int(rows.conditions.get("prompt_length", [caption])[0]))
        self._hidden = image + caption - self._visible

        refiner = _blocks(model.weights()[part].layer_shapes(), "noise_refiner")
        self._refiners = _Refiners(tuple(zip(refiner, refiner, strict=True)), _batch(model))
        self._no_early_hints = dict.fromkeys(refiner, np.zeros((1, image, width), np.float32))
        names = (name for name, _ in _main_hints(model, controlnets).hints)
        self._no_hints = dict.fromkeys(names, np.zeros((1, image + caption, width), np.float32))

    def __call__(self, inputs: Tensors, scales: Sequence[float]) -> Values:
        hints: Values = dict(self._no_hints)
        if not any(scales):
            return hints
        values = self._stages.prepare(inputs) if self._stages else self._conditions | inputs
        embedded = self._run(values, _Embedders())
        for number, scale in enumerate(scales):
            if scale:
                own = self._hints(
                    number, values, embedded | {"scale": np.array([scale], np.float32)}
                )
                hints |= {f"control.{number}.{block}": hint for block, hint in own.items()}
        return hints

    def _hints(self, number: int, values: Values, embedded: Values) -> Values:
        controlnet = self._controlnets[number]
        refiner = _REFINER if _REFINER in controlnet.manifest.parts else CONTROLNET
        early = controlnet.run(
            refiner, embedded | {_CONTROL: self._controls[number]}, keep=self._keep
        )
        joined = self._run(values | self._no_early_hints | early, self._refiners)
        if self._hidden:
            joined = {name: each[:, : self._visible] for name, each in joined.items()}
        given = embedded | joined | {_CONTROL: early[_REFINED]}
        del early  # version 2.0's has a hint from every layer
        outputs = controlnet.run(CONTROLNET, given, keep=self._keep)
        hints = {block: outputs[block] for block in _blocks(outputs, "layers")}
        if self._hidden:
            return {b: np.pad(v, [(0, 0), (0, self._hidden), (0, 0)]) for b, v in hints.items()}
        return hints

    def _run(self, values: Values, excerpt: _Embedders | _Refiners) -> Values:
        file = FIRST if self._stages else GRAPH_FILE
        return self._model.run(self._model.denoiser, values, file, self._keep, excerpt)


def _padded(length: int) -> int:
    return length + -length % _TOKEN_MULTIPLE


Z_CONTROLNET = AddOnRules(_edit, _attach)
