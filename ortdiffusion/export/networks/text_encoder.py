"""What text encoders have in common: each comes with a tokenizer."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import transformers

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import Example, Run, TorchReference
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import Tokenization
from ortdiffusion.weights.formats import first_bytes

_PROMPTS = ["A photo of a dog, on the beach!", "", "an oil painting of two cats " * 20]


class TextEncoder(Network):
    role = "prompt"
    own_options: ClassVar[tuple[str, ...]] = ("lora",)
    tokenizer_class: ClassVar[str]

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

    @contextmanager
    def reading_chat_template(self) -> Iterator[None]:
        """Blame the tokenizer's chat template for any error inside."""
        try:
            yield
        except Exception as error:  # transformers' or jinja2's
            raise ModelError(
                f"Can't use the chat template in {self.tokenizer_folder}: {first_line(error)}. "
                "Use the one that came with the model."
            ) from error


def tokenizer_name(part: str) -> str:
    """Return the name of an encoder's tokenizer, in a pipeline and in an export."""
    return part.replace("text_encoder", "tokenizer")


def transformers_config(network: Network, config_class: Any) -> Any:
    """Return the network's config as this class of transformers, or refuse another model's."""
    config = copy.deepcopy(network.component.config)
    if config.get("model_type", config_class.model_type) != config_class.model_type:
        raise network.unsupported(f"the class {network.component.class_name}")
    return config_class.from_dict(config)


def example_prompts(encoder: TextEncoder) -> dict[str, Example]:
    """Return the example for `input_ids`: a usual prompt, an empty one and a long one."""

    def input_ids(shape: list[int], rng: np.random.Generator) -> Array:
        rules = encoder.tokenization("", None)
        prompts = [_PROMPTS[row % len(_PROMPTS)] for row in range(shape[0])]
        texts = [rules.prefix + prompt + rules.suffix for prompt in prompts]
        rows = encoder.tokenizer(texts, padding="max_length", max_length=shape[1], truncation=True)
        return np.array(rows.input_ids, np.int32)

    return {"input_ids": input_ids}


def language_reference(encoder: TextEncoder, run: Run, **examples: Example) -> TorchReference:
    """Return the reference of a language model, a few of whose tokens have huge states."""
    return TorchReference(run, example_prompts(encoder) | examples, comparable=by_token)


def by_token(values: Array, expected: Array) -> Array:
    """Divide each token by its expected length, so that a huge one hides no error in the rest."""
    relative: Array = values / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)[..., None]
    return relative
