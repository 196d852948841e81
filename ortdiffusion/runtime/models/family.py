"""The declarations of a family and its add-ons, and the types that `generation/` hands them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

from PIL import Image

from ortdiffusion.arrays import Array, Size, Tensors, Values
from ortdiffusion.errors import InputError, about
from ortdiffusion.imaging import ImageLike, read_image
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph import Edit
from ortdiffusion.options import FIELDS
from ortdiffusion.request import Request
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.source_image import SourceImage

T = TypeVar("T")


class FilledRequest(Request):
    """A request with every default filled in. Its lists are tuples, which are empty if absent."""

    seed: int
    steps: int
    width: int
    height: int
    guidance: float
    guidance_end: float
    sampler: str
    recorded: Request  # the same, as results and records have it: an absent list is None

    def __init__(self, recorded: Request) -> None:
        lists = {name: getattr(recorded, name) or () for name, row in FIELDS.items() if row.is_list}
        vars(self).update(vars(recorded), recorded=recorded, **lists)


class Prompt(NamedTuple):
    text: str
    field: str  # "prompt" or "negative"
    request: Request  # for the options that say how to read the text
    references: Sequence[Image.Image] = ()  # fitted, for an encoder that sees images
    shared: Tensors | None = None  # for what the encoder makes of them, whatever the text

    def token_ids(self, model: Model, part: str) -> tuple[tuple[int, ...], int]:
        """Return the ids for one text encoder, and their number without the padding."""
        tokenizer = model.tokenizer(part)
        with about(self.field):
            return tokenizer(self.text)


class Canvas(NamedTuple):
    """A pass's request, size and references: all that conditions it, apart from its prompts."""

    request: FilledRequest
    size: Size
    references: Sequence[Array]  # their latents


@dataclass(frozen=True)
class Conditions:
    """The inputs and the output of a denoiser's graph throughout one pass."""

    # The inputs that never change: the prompt's, and under guidance the negative prompt's.
    rows: list[Tensors]
    # The other inputs, from the scaled latents and the timestep.
    inputs: Callable[[Array, float], Tensors]
    # The model's prediction, in the layout of the latents, from the graph's outputs.
    prediction: Callable[[Tensors], Array]
    may_batch: bool = False  # whether one call can take both rows, if their shapes are equal
    # Turns a row into the graph's inputs at its first step. It may run the denoiser for that.
    prepare: Callable[[Tensors], Values] = dict


@dataclass(frozen=True)
class References:
    """A family's rules for reference images. The manifest says whether a model takes any."""

    # Returns an image at the size that it is encoded in.
    fit: Callable[[Image.Image], Image.Image]
    # Returns the size to generate by default, from the images as they were given.
    size: Callable[[Sequence[Image.Image]], Size]
    includes_source: bool = False  # whether inpainting shows it the source, as the first
    are_in_prompt: bool = False  # whether the text encoder reads them too


@dataclass(frozen=True)
class Family:
    name: str  # as in the manifest
    # Returns one prompt's embeddings, under the names that `Pipeline.encode` gives them.
    encode: Callable[[Model, Prompt], Tensors]
    conditions: Callable[[Model, list[Tensors], Canvas], Conditions]  # takes each row's embeddings
    neutral_guidance: int = 1  # 0 or 1: the scale that gives the prompt's own prediction
    has_prompt_syntax: bool = False  # whether the web UI's brackets and clip skip apply
    ays_sigmas: tuple[float, ...] = ()  # its Align Your Steps schedule, for ten steps
    latent_patch: int = 1  # the side of the square of VAE latents that one latent's channels hold
    references: References | None = None
    add_ons: Mapping[str, type["AddOnGroup"]] = field(default_factory=dict)  # by their kind


@dataclass(frozen=True, eq=False)
class Rows:
    """The conditions of one call of the denoiser: a prompt, a negative prompt, or both."""

    conditions: Tensors
    are_negative: Sequence[bool]
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """Return `make(rows, *arguments)`, which is computed once, and freed with these rows.

        A device holds on to an array that comes again at the next step, and so needn't copy it.
        """
        if (key := (make, *arguments)) not in self._kept:
            self._kept[key] = make(self, *arguments)
        return cast(T, self._kept[key])


@dataclass(frozen=True)
class AddOnUse:
    export: Model
    image: Image.Image
    scale: float


class AddOnGroup(ABC):
    """A request's add-ons of one kind, in order, which act on the base model's denoiser.

    Any with a scale of 0 is checked and then left out, so it costs nothing and changes nothing.
    """

    field: ClassVar[str]  # the option that names them
    image_field: ClassVar[str]  # the option that gives each an image

    def __init__(self, model: Model, request: Request, exports: Sequence[Model]) -> None:
        images = getattr(request, self.image_field) or ()
        if len(images) != len(exports):
            raise InputError(
                f"Each {exports[0].manifest.title} needs one image, and {len(images) or 'none'} "
                f"came for {len(exports)}. Give one {option(self.image_field)} for each "
                f"{option(self.field)}, in order.",
                field=self.image_field if images else self.field,
            )
        uses = []
        self.choices: list[tuple[str, float]] = []  # for the request, with each scale filled in
        for number, (name, scale) in enumerate(getattr(request, self.field)):
            export = exports[number]
            assert export.manifest.add_on is not None
            scale = export.manifest.add_on.scale if scale is None else scale
            self.choices.append((name, scale))
            with about(self.image_field):
                uses.append(self.read(export, images[number], scale, request, number))
        with about(self.field):
            self.edit(model, exports)
        self.uses: Sequence[AddOnUse] = [use for use in uses if use.scale]

    @property
    def exports(self) -> list[Model]:
        return [use.export for use in self.uses]

    @staticmethod
    @abstractmethod
    def edit(model: Model, exports: Sequence[Model]) -> Edit:
        """Return the change that gives the denoiser their inputs. Raise if one doesn't fit."""

    @abstractmethod
    def prepare(self) -> None:
        """Encode the images, before a pass's first step. Nothing may stay on a device."""

    @abstractmethod
    def feed(self, rows: Rows, inputs: Tensors, scales: tuple[float, ...]) -> Values:
        """Return the inputs that `edit` added, for these rows and one step's inputs and scales."""

    def read(
        self, export: Model, image: ImageLike, scale: float, request: Request, number: int
    ) -> AddOnUse:
        """Return the add-on with this number in the request, with its image and its settings."""
        return AddOnUse(export, read_image(image), scale)

    def for_pass(self, model: Model, size: Size, source: SourceImage | None) -> Self:
        """Return the group for one pass. `model` is the pass's, which has every group's edit."""
        return self

    def scales(self, steps: int) -> list[tuple[float, ...]]:
        """Return every add-on's scale, for each of a pass's steps."""
        return [tuple(use.scale for use in self.uses)] * steps

    def least_steps(self) -> int:
        """Return the fewest steps that they need. A model's lower default is raised to that."""
        return 1

    def sizing_image(self) -> SourceImage | None:
        """Return the image whose shape the result has by default, if there is one."""
        return None


def misfit(model: Model, add_on: Model, reason: str) -> InputError:
    name, title = model.folder.name, add_on.manifest.title
    return InputError(
        f"The {title} {add_on.folder.name} doesn't fit {name}: {reason}. "
        f"Use one that was made for {name}'s base model."
    )


def check_static_length(model: Model, rows: list[Tensors]) -> None:
    static = model.manifest.static
    if static and any(r["encoder_hidden_states"].shape[1] != static.sequence_length for r in rows):
        raise InputError(
            f"This export reads {static.sequence_length} tokens. Give it that many.",
            field="prompt_embeds",
        )
