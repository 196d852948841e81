"""The base classes of text encoders, each of which comes with a tokenizer."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, ClassVar

import gguf
import numpy as np
import transformers

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import Example, Run, TorchReference
from ortdiffusion.export.precision.methods import LARGE_ENCODER
from ortdiffusion.export.sources.matching import Alias
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import Tokenization
from ortdiffusion.weights.formats import first_bytes

_PROMPTS = ["A photo of a dog, on the beach!", "", "an oil painting of two cats " * 20]
_llama_cpp_names = cache(gguf.get_tensor_name_map)


class TextEncoder(Network):
    role = "prompt"
    own_options: ClassVar[tuple[str, ...]] = ("lora",)
    tokenizer_class: ClassVar[str]
    always_pads: ClassVar[bool] = True  # to `length`, and not only for a static graph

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

    def tokenization(self, folder: str, static_length: int | None) -> Tokenization:
        length, padded = static_length or self.length, self.always_pads or bool(static_length)
        return Tokenization(folder, length, self.tokenizer.pad_token_id, padded)

    def example_ids(self, shape: list[int], rng: np.random.Generator) -> Array:
        """Return the example for `input_ids`: a usual prompt, an empty one and a long one."""
        rules = self.tokenization("", None)
        prompts = [_PROMPTS[row % len(_PROMPTS)] for row in range(shape[0])]
        texts = [rules.prefix + prompt + rules.suffix for prompt in prompts]
        rows = self.tokenizer(texts, padding="max_length", max_length=shape[1], truncation=True)
        return np.array(rows.input_ids, np.int32)

    def check_weights(self) -> None:
        self.tokenization("", None)  # a bad tokenizer shouldn't wait for the download
        super().check_weights()


class LanguageModel(TextEncoder):
    """A large text encoder, a few of whose tokens have huge states."""

    methods = LARGE_ENCODER
    is_large = True
    length = usual_tokens = 512

    def make_reference(self, run: Run, **examples: Example) -> TorchReference:
        return TorchReference(run, {"input_ids": self.example_ids, **examples}, comparable=by_token)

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


def llama_cpp_aliases(name: str, architecture: gguf.MODEL_ARCH, layers: int) -> list[Alias]:
    """Return llama.cpp's name for a parameter of transformers' whole model, if it has one."""
    key = _llama_cpp_names(architecture, layers).get_name(name, try_suffixes=(".weight", ".bias"))
    return [Alias(key)] if key else []


def by_token(values: Array, expected: Array) -> Array:
    """Divide each token by its expected length, so that a huge one hides no error in the rest."""
    relative: Array = values / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)[..., None]
    return relative
