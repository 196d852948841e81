"""What text encoders have in common: each comes with a tokenizer."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import transformers

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import Tokenization
from ortdiffusion.weights.formats import first_bytes

_PROMPTS = ["A photo of a dog, on the beach!", "", "an oil painting of two cats " * 20]


def tokenizer_name(part: str) -> str:
    """Return the name of an encoder's tokenizer, in a pipeline and in an export."""
    return part.replace("text_encoder", "tokenizer")


def by_token(values: Array, expected: Array) -> Array:
    """Divide each token by its expected length, so that a huge one hides no error in the rest."""
    relative: Array = values / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)[..., None]
    return relative


class TextEncoder(Network):
    role = "prompt"
    own_options: ClassVar[tuple[str, ...]] = ("lora",)
    tokenizer_class: ClassVar[str]
    has_hidden_states = True  # False leaves out the outputs that only clip skip reads

    def __init__(self, component: Component) -> None:
        # In a folder that isn't named as a pipeline's encoder, the tokenizer is with the weights.
        self.tokenizer_folder = component.folder.with_name(tokenizer_name(component.folder.name))
        super().__init__(component)

    @cached_property
    def tokenizer(self) -> Any:
        # Without its files transformers would quietly make an empty tokenizer.
        folder = self.tokenizer_folder
        files = [folder / name for name in ("vocab.json", "tokenizer.json")]
        starts = [first_bytes(path) for path in files if path.is_file()]
        try:
            if not starts:
                raise FileNotFoundError("it has no vocab.json or tokenizer.json")
            return getattr(transformers, self.tokenizer_class).from_pretrained(folder)
        except Exception as error:
            raise ModelError(
                f"Can't load the tokenizer in {folder}: {first_line(error)}. "
                "Download the model again."
            ) from error

    @property
    @abstractmethod
    def length(self) -> int:
        """The most tokens that diffusers' pipeline reads."""

    @property
    def usual_tokens(self) -> int:
        return self.length

    def tokenization(self, folder: str, static_length: int | None) -> Tokenization:
        return Tokenization(folder, static_length or self.length, self.tokenizer.pad_token_id)

    def check_weights(self) -> None:
        self.tokenization("", None)  # a bad tokenizer shouldn't wait for the download
        super().check_weights()

    def made_up_input(self, name: str, shape: list[int], rng: np.random.Generator) -> Array:
        rules = self.tokenization("", None)
        prompts = [_PROMPTS[row % len(_PROMPTS)] for row in range(shape[0])]
        encoded = self.tokenizer(
            [rules.prefix + prompt + rules.suffix for prompt in prompts],
            padding="max_length",
            max_length=shape[1],
            truncation=True,
        )
        return np.array(encoded.input_ids, np.int32)
