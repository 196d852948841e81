"""Z-Image's ControlNet: a hint for some of the transformer's blocks, added to their results.

It has no embedders of its own. A step runs two excerpts of the transformer in turn with its graphs:
the embedders, its refiner, the transformer's refiners with its first hints, and its main layers.
The transformer then gets those first hints too, as in the authors' code and unlike diffusers.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ortdiffusion.arrays import Array, Tensors, Values
from ortdiffusion.errors import ModelError
from ortdiffusion.manifest import CONTROLNET, GRAPH_FILE, HINT_ENCODER, VAE_ENCODER
from ortdiffusion.model_names import is_for_eight_steps
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.model import FIRST, Model, Stages, runs_in_stages
from ortdiffusion.runtime.models.family import AddOnRules, AddOnUse, Feed, Rows, Target, misfit
from ortdiffusion.runtime.results import to_pixels

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import GraphEditor

_REFINER = "control_refiner"  # a part, which version 2.0 lacks
_CONTROL, _REFINED = "control.tokens", "control.refined"
_TOKENS, _TIME, _ANGLES = "transformer.tokens", "transformer.time", "transformer.angles"
_LAST_LAYER = ".feed_forward.w2"  # of a block
_TOKEN_MULTIPLE = 32  # that image and caption are each padded to
_NOISE_REFINER, _LAYERS = "noise_refiner", "layers"  # the transformer's stacks that take hints
_UNDISTILLED_STEPS = 25  # as in the authors' examples for Turbo


@dataclass(frozen=True)
class _AddHints:
    hints: tuple[tuple[str, str], ...]  # each new input, and the block that it follows
    batch: int

    def apply(self, editor: "GraphEditor") -> None:
        added = editor.added
        for block in dict.fromkeys(block for _, block in self.hints):
            if site := editor.sites.get(block + _LAST_LAYER):  # or it is in another stage
                length = "control.length" if block.startswith(_LAYERS) else "control.image_length"
                shape: list[int | str] = [self.batch, length, site.shape[0]]
                inputs = [added.input(name, shape) for name, own in self.hints if own == block]
                editor.add_to(editor.made_by(block), reduce(partial(added.op, "Add"), inputs))


@dataclass(frozen=True)
class _Embedders:
    """Gives the image's tokens before the noise refiner."""

    name: ClassVar[str] = "embedders"

    def apply(self, editor: "GraphEditor") -> None:
        time = editor.sites["noise_refiner.0.adaLN_modulation.0"].x
        editor.cut_to(_inputs_of(editor, _NOISE_REFINER) | {_TIME: time})


@dataclass(frozen=True)
class _Refiners(_AddHints):
    """Gives the image's tokens and then the caption's, after both refiners."""

    name: ClassVar[str] = "refiners"

    def apply(self, editor: "GraphEditor") -> None:
        super().apply(editor)
        editor.cut_to(_inputs_of(editor, _LAYERS))


def _inputs_of(editor: "GraphEditor", blocks: str) -> dict[str, str]:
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
    hints = (*_hint_inputs(controlnets, _NOISE_REFINER), *_hint_inputs(controlnets, _LAYERS))
    return _AddHints(hints, _batch(model))


def _hint_inputs(controlnets: Sequence[Model], stack: str) -> tuple[tuple[str, str], ...]:
    """Return the name of each hint for a stack, and the block that it follows."""
    blocks = enumerate(_hinted(each, stack) for each in controlnets)
    return tuple((_input_name(number, block), block) for number, own in blocks for block in own)


def _input_name(number: int, block: str) -> str:
    return f"control.{number}.{block}"


def _least_steps(controlnet: Model) -> int:
    """Version 2 undoes Turbo's distillation and blurs at 8 steps, unless it was distilled too."""
    is_version_2 = bool(_hinted(controlnet, _NOISE_REFINER))
    is_distilled = is_for_eight_steps(controlnet.manifest.source)
    return _UNDISTILLED_STEPS if is_version_2 and not is_distilled else 1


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
    for block in ("noise_refiner.0", *_hinted(controlnet, f"({_NOISE_REFINER}|{_LAYERS})")):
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

        early = _hint_inputs(controlnets, _NOISE_REFINER)
        self._refiners = _Refiners(early, _batch(model))
        self._no_hints: Values = {}
        for hints, length in (
            (early, image),
            (_hint_inputs(controlnets, _LAYERS), image + caption),
        ):
            zeros = np.zeros((1, length, width), np.float32)
            self._no_hints |= {name: zeros for name, _ in hints}

    def __call__(self, inputs: Tensors, scales: Sequence[float]) -> Values:
        hints = dict(self._no_hints)
        if not any(scales):
            return hints
        values = self._stages.prepare(inputs) if self._stages else self._conditions | inputs
        embedded = self._run(values, _Embedders())
        refined: dict[int, Values] = {}
        for number, scale in enumerate(scales):
            if scale:
                own: Values = {"scale": np.array([scale], np.float32)}
                early, tokens = self._refine(number, embedded | own)
                hints |= early
                refined[number] = own | {_CONTROL: tokens}
        # Each one's main layers read the tokens that all of their first hints have changed.
        joined = self._run(values | hints, self._refiners)
        if self._hidden:
            joined = {name: each[:, : self._visible] for name, each in joined.items()}
        for number, own in refined.items():
            hints |= self._main_hints(number, embedded | joined | own)
        return hints

    def _refine(self, number: int, embedded: Values) -> tuple[Values, Any]:
        """Return a ControlNet's hints for the noise refiner, and its own refined tokens."""
        controlnet, given = self._controlnets[number], embedded | {_CONTROL: self._controls[number]}
        refiner = _REFINER if _REFINER in controlnet.manifest.parts else CONTROLNET
        outputs = controlnet.run(refiner, given, keep=self._keep)
        return _hints_among(outputs, number, _NOISE_REFINER), outputs[_REFINED]

    def _main_hints(self, number: int, given: Values) -> Values:
        outputs = self._controlnets[number].run(CONTROLNET, given, keep=self._keep)
        hints = _hints_among(outputs, number, _LAYERS)
        if self._hidden:
            return {n: np.pad(v, [(0, 0), (0, self._hidden), (0, 0)]) for n, v in hints.items()}
        return hints

    def _run(self, values: Values, excerpt: _Embedders | _Refiners) -> Values:
        file = FIRST if self._stages else GRAPH_FILE
        return self._model.run(self._model.denoiser, values, file, self._keep, excerpt)


def _hints_among(outputs: Values, number: int, stack: str) -> Values:
    """Return a ControlNet's outputs for one stack, under the names of the transformer's inputs."""
    return {_input_name(number, block): outputs[block] for block in _blocks(outputs, stack)}


def _padded(length: int) -> int:
    return length + -length % _TOKEN_MULTIPLE


Z_CONTROLNET = AddOnRules(_edit, _attach, _least_steps)
