"""What a family declares. `generation.denoiser` does the rest, in the same way for all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from PIL import Image

from ortdiffusion.arrays import Array, Size, Tensors, Values
from ortdiffusion.errors import InputError
from ortdiffusion.onnxgraph import Edit
from ortdiffusion.request import Request
from ortdiffusion.runtime.model import Model


class Masked(NamedTuple):
    """What inpainting starts from, at the size of a pass."""

    picture: Image.Image
    mask: Array  # [1, 1, height, width], true where it is repainted


class Target(NamedTuple):
    """The image that a pass draws."""

    size: Size
    references: Sequence[Array] = ()  # their latents
    masked: Masked | None = None


class AddOnUse(NamedTuple):
    """A ControlNet or an IP-Adapter, with its picture and settings."""

    model: Model
    picture: Image.Image  # a ControlNet's has the size of its pass
    scale: float
    mode: int | None = None  # of a union ControlNet
    span: tuple[float, float] = (0, 1)  # of the steps that it acts on


class Rows(NamedTuple):
    """What one call of the denoiser is bound to: a prompt, a negative prompt, or both."""

    conditions: Tensors
    are_negative: Sequence[bool]


# Returns the inputs that an edit gave the denoiser, with a row for each prompt. It takes a step's
# own inputs, and each add-on's scale at that step.
Feed: TypeAlias = Callable[[Tensors, Sequence[float]], Values]


@dataclass(frozen=True)
class AddOnRules:
    """How a family takes one kind of add-on. Each function gets all of that kind, in order."""

    # Returns the change to the denoiser's graphs. Raises if an add-on doesn't fit the model.
    edit: Callable[[Model, Sequence[Model]], Edit]
    # Encodes the pictures, once for a pass. Its result is called for each set of prompts.
    attach: Callable[[Model, Sequence[AddOnUse], Target], Callable[[Rows], Feed]]
    # Returns the fewest steps that one of them needs. A model's lower default is raised to that.
    least_steps: Callable[[Model], int] = lambda add_on: 1


def misfit(model: Model, add_on: Model, reason: str) -> InputError:
    name, title = model.folder.name, add_on.manifest.title
    return InputError(
        f"The {title} {add_on.folder.name} doesn't fit {name}: {reason}. "
        f"Use one that was made for {name}'s base model."
    )


@dataclass(frozen=True)
class Conditions:
    """How a denoiser's graph is called throughout one pass."""

    # The inputs that never change: the prompt's, and under guidance the negative prompt's.
    rows: list[Tensors]
    # The other inputs, from the scaled latents and the timestep.
    inputs: Callable[[Array, float], Tensors]
    # The model's prediction, in the layout of the latents, from the graph's outputs.
    prediction: Callable[[Tensors], Array]
    may_batch: bool = False  # whether one call can take both rows, if their shapes are equal
    # Turns a row into the graph's inputs at its first step. It may run the denoiser for that.
    prepare: Callable[[Tensors], Values] = dict


class Prompt(NamedTuple):
    text: str
    references: Sequence[Image.Image] = ()  # fitted, for an encoder that sees pictures
    shared: Tensors | None = None  # for what the encoder makes of them, whatever the text


@dataclass(frozen=True)
class References:
    """How a family takes reference images. The manifest says whether a model does."""

    # Returns a picture at the size that it is encoded in.
    fit: Callable[[Image.Image], Image.Image]
    # Returns the size to draw by default, from the pictures as they were given.
    size: Callable[[Sequence[Image.Image]], Size]
    includes_source: bool = False  # whether inpainting shows it the source, as the first
    are_in_prompt: bool = False  # whether the text encoder reads them too


@dataclass(frozen=True)
class Family:
    name: str  # as in the manifest
    # Returns one prompt's embeddings, under the names that `Pipeline.encode` gives them.
    encode: Callable[[Model, Prompt, Request], Tensors]
    # Takes the embeddings of each row, and a request with its defaults filled in.
    conditions: Callable[[Model, list[Tensors], Request, Target], Conditions]
    neutral_guidance: int = 1  # 0 or 1: the scale that gives the prompt's own prediction
    has_prompt_syntax: bool = False  # whether brackets mean what they do in the web UI
    ays_sigmas: tuple[float, ...] = ()  # its Align Your Steps schedule, for ten steps
    latent_patch: int = 1  # the side of the square of VAE latents that one latent's channels hold
    references: References | None = None
    add_ons: Mapping[str, AddOnRules] = field(default_factory=dict)  # by their kind


def check_static_length(model: Model, rows: list[Tensors]) -> None:
    static = model.manifest.static
    if static and any(r["encoder_hidden_states"].shape[1] != static.sequence_length for r in rows):
        raise InputError(f"This export reads {static.sequence_length} tokens. Give it that many.")


def refuse_embeddings(family: Family, references: Sequence[Image.Image]) -> None:
    """Raise if a prompt's embeddings can't be handed over apart from these references."""
    if references and family.references and family.references.are_in_prompt:
        raise InputError(
            "This model encodes a prompt together with its references, so embeddings can't be "
            "used with them. Give `generate` the prompt as text."
        )


def refuse_clip_skip(request: Request, title: str) -> None:
    if request.clip_skip is not None:
        raise InputError(f"{title} reads none of CLIP's hidden states. Leave out --clip-skip.")
