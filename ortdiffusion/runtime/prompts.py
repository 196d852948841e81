"""Prompts to token ids."""

import logging
import textwrap
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.manifest import Tokenization
from ortdiffusion.runtime.arrays import Array

log = logging.getLogger(__name__)


class PromptTokenizer:
    def __init__(self, path: Path, tokenization: Tokenization) -> None:
        try:
            self._tokenizer = Tokenizer.from_buffer(path.read_bytes())
        except Exception as error:  # tokenizers raises plain Exception
            raise ModelError(
                f"Can't read {path}: {first_line(error)}. Export the model again."
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._length, self._pad_id = tokenization.length, tokenization.pad_id

    def __call__(self, prompts: list[str]) -> Array:
        ids = np.full((len(prompts), self._length), self._pad_id, np.int32)
        for row, prompt in zip(ids, prompts, strict=True):
            encoding = self._tokenizer.encode(prompt)
            tokens = encoding.ids
            if len(tokens) > self._length:
                rest = prompt[encoding.offsets[self._length - 1][0] :]
                log.warning(
                    "The prompt has %d tokens and the model reads %d. Left out: %s",
                    len(tokens) - 2,
                    self._length - 2,
                    textwrap.wrap(rest, 80, max_lines=1, placeholder="...")[0],
                )
                tokens = [*tokens[: self._length - 1], tokens[-1]]
            row[: len(tokens)] = tokens
        return ids
