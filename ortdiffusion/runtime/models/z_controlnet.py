"""Z-Image's ControlNet: a hint for some of the transformer's blocks, added to their results.

It has no embedders of its own. A step runs two excerpts of the transformer in turn with its graphs:
the embedders, its refiner, the transformer's refiners with its first hints, and its main layers.
The transformer then gets those first hints too, as in the authors' code and unlike diffusers.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ortdiffusion.arrays import Array, Tensors, Values, to_pixels
from ortdiffusion.manifest import CONTROLNET, GRAPH_FILE, HINT_ENCODER, VAE_ENCODER
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.model import FIRST, Model, Stages, runs_in_stages
from ortdiffusion.runtime.models.controlnet import ControlNets
from ortdiffusion.runtime.models.family import Rows, misfit

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import GraphEditor

_REFINER = "control_refiner"  # a part, which version 2.0 lacks
_CONTROL, _REFINED = "control.tokens", "control.refined"
_TOKENS, _TIME, _ANGLES = "transformer.tokens", "transformer.time", "transformer.angles"
_LAST_LAYER = ".feed_forward.w2"  # of a block
_TOKEN_MULTIPLE = 32  # that image and caption are each padded to
_NOISE_REFINER, _LAYERS = "noise_refiner", "layers"  # the transformer's stacks that take hints
_UNDISTILLED_STEPS = 25  # as in the authors' examples for Turbo


class ZImageControlNets(ControlNets):
    """Z-Image's ControlNets. The transformer never takes two prompts in a call."""

    @staticmethod
    def edit(model: Model, exports: Sequence[Model]) -> "_AddHints":
        model.check_has_part(VAE_ENCODER, "read a ControlNet's image")
        model.check_takes_adapters(model.denoiser)
        for export in exports:
            if reason := _why_it_does_not_fit(model, export):
                raise misfit(model, export, reason)
        hints = (*_hint_inputs(exports, _NOISE_REFINER), *_hint_inputs(exports, _LAYERS))
        return _AddHints(hints, _batch(model))

    def least_steps(self) -> int:
        """Version 2 undoes Turbo's distillation and blurs at 8 steps, unless distilled itself."""
        sources = (e.manifest.source for e in self.exports if _hinted(e, _NOISE_REFINER))
        return 1 if all(map(is_for_eight_steps, sources)) else _UNDISTILLED_STEPS

    def prepare(self) -> None:
        # The VAE does all of its work first, so that it loads once.
        encoded = [vae.encode(self.model, to_pixels(use.image)).mean for use in self.uses]
        widths = [e.manifest.parts[HINT_ENCODER].interface["latents"] for e in self.exports]
        masked = [self._inpainting_channels()] if max(widths) > encoded[0].shape[1] else []
        self._controls: list[Array] = []
        for export, latents, width in zip(self.exports, encoded, widths, strict=True):
            channels = np.concatenate([latents, *masked], 1)[:, :width]
            self._controls.append(export.run(HINT_ENCODER, {"latents": channels})[_CONTROL])
        self._refiners = _Refiners(_hint_inputs(self.exports, _NOISE_REFINER), _batch(self.model))

    def feed(self, rows: Rows, inputs: Tensors, scales: tuple[float, ...]) -> Values:
        hints = dict(rows.once(self._zeros))
        if not any(scales):
            return hints
        stages, keep = rows.once(self._stages), self.stays_on_device
        values = stages.prepare(inputs) if stages else rows.conditions | inputs
        run = partial(self.model.run, self.model.denoiser, file=FIRST if stages else GRAPH_FILE)
        embedded = run(values, keep=keep, excerpt=_Embedders())
        refined: dict[int, Values] = {}
        for number, export in enumerate(self.exports):
            if scales[number]:
                own: Values = {"scale": np.array([scales[number]], np.float32)}
                part = _REFINER if _REFINER in export.manifest.parts else CONTROLNET
                given = embedded | own | {_CONTROL: self._controls[number]}
                outputs = export.run(part, given, keep=keep)
                hints |= _hints_among(outputs, number, _NOISE_REFINER)
                refined[number] = own | {_CONTROL: outputs[_REFINED]}
        # Each one's main layers read the tokens that all of their first hints have changed.
        joined = run(values | hints, keep=keep, excerpt=self._refiners)
        if hidden := _hidden_tokens(rows):
            joined = {name: tokens[:, :-hidden] for name, tokens in joined.items()}
        for number, own in refined.items():
            outputs = self.uses[number].export.run(CONTROLNET, embedded | joined | own, keep=keep)
            for name, hint in _hints_among(outputs, number, _LAYERS).items():
                hints[name] = np.pad(hint, [(0, 0), (0, hidden), (0, 0)]) if hidden else hint
        return hints

    def _inpainting_channels(self) -> Array:
        """Return what is kept, as a mask and as latents. Without a mask, nothing is."""
        if not (self.source and self.source.mask):
            channels, *sides = self.model.latent_shape(self.size)
            return np.zeros((1, 1 + channels, *sides), np.float32)
        kept, step = ~self.source.repainted(self.size), self.model.recipe.latents.downscale
        latents = vae.encode(self.model, to_pixels(self.source.resized(self.size)) * kept).mean
        return np.concatenate([kept[..., ::step, ::step], latents], 1, dtype=np.float32)

    def _stages(self, rows: Rows) -> Stages | None:
        model = self.model
        in_stages = runs_in_stages(model.manifest.parts[model.denoiser], model.pool.provider)
        return Stages(model, model.denoiser, rows.conditions) if in_stages else None

    def _zeros(self, rows: Rows) -> Values:
        """Return the hints of ControlNets that don't act."""
        _, length, width = self._controls[0].shape
        image, caption = _padded(length), _padded(rows.conditions["prompt_embeds"].shape[1])
        hints: Values = {}
        for stack, tokens in ((_NOISE_REFINER, image), (_LAYERS, image + caption)):
            zeros = np.zeros((1, tokens, width), np.float32)
            hints |= {name: zeros for name, _ in _hint_inputs(self.exports, stack)}
        return hints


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


def _hint_inputs(controlnets: Sequence[Model], stack: str) -> tuple[tuple[str, str], ...]:
    """Return the name of each hint for a stack, and the block that it follows."""
    blocks = enumerate(_hinted(controlnet, stack) for controlnet in controlnets)
    return tuple((_input_name(number, block), block) for number, own in blocks for block in own)


def _input_name(number: int, block: str) -> str:
    return f"control.{number}.{block}"


def is_for_eight_steps(name: str) -> bool:
    """Return whether a ControlNet's name says that it was distilled to Turbo's eight steps."""
    return bool(re.search(r"(?<![0-9])8[\W_]?steps?", name, re.IGNORECASE))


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


def _hints_among(outputs: Values, number: int, stack: str) -> Values:
    """Return a ControlNet's outputs for one stack, under the names of the transformer's inputs."""
    return {_input_name(number, block): outputs[block] for block in _blocks(outputs, stack)}


def _hidden_tokens(rows: Rows) -> int:
    """Return how many of a static caption's tokens lie past its padding, hidden from all others."""
    length = rows.conditions["prompt_embeds"].shape[1]
    return _padded(length) - _padded(int(rows.conditions.get("prompt_length", [length])[0]))


def _padded(length: int) -> int:
    return length + -length % _TOKEN_MULTIPLE
