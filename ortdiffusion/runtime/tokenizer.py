"""Turning prompts into token ids. Long ones fill CLIP's rows as they do in the web UI."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.interop.prompts import Fragment
from ortdiffusion.manifest import TOKENIZER_FILE, Tokenization
from ortdiffusion.messages import warn
from ortdiffusion.runtime.adapters.embeddings import Embeddings

_START, _END = "<|startoftext|>", "<|endoftext|>"
_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_COMMA_BACKTRACK = 20  # how many tokens back a full chunk looks for a comma


class Token(NamedTuple):
    id: int
    weight: float = 1.0
    span: int = 1  # tokens from here to the end of an embedding, which stays in one chunk


class PromptTokenizer:
    def __init__(self, folder: Path, tokenization: Tokenization) -> None:
        path = folder / TOKENIZER_FILE if (folder / TOKENIZER_FILE).exists() else folder
        try:
            if path == folder:
                self._tokenizer = clip_tokenizer(folder)
            else:
                self._tokenizer = Tokenizer.from_buffer(path.read_bytes())
        except Exception as error:  # tokenizers raises plain Exception
            raise ModelError(
                f"Can't read {path}: {first_line(error)}. Export the model again."
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenization, self.dropped = tokenization, tokenization.dropped

    def __call__(self, prompt: str) -> tuple[tuple[int, ...], int]:
        """Return a prompt's ids, and their number without the padding."""
        ids, tokenization = self._prompt_ids(prompt), self._tokenization
        spare = tokenization.length - len(ids) if tokenization.padded else 0
        return (*ids, *[tokenization.pad_id] * spare), len(ids)

    def chunks(
        self, passages: list[list[Fragment]], only_one: bool, embeddings: Embeddings | None = None
    ) -> list[list[Token]]:
        """Return one or more rows for CLIP, each with its start and end tokens and its padding."""
        size = self._tokenization.length - 2
        tokens = [
            [token for fragment in passage for token in self.tokens(fragment, embeddings)]
            for passage in passages
        ]
        if not only_one:
            return list(map(self.row, in_chunks(tokens, size, self.encode(",")[0])))
        joined = [token for passage in tokens for token in passage]
        if len(passages) > 1:
            warn("BREAK has no effect: a static export reads one chunk.")
        if rest := joined[size:]:
            known = [token.id for token in rest[:size] if token.id >= 0]
            text = self._tokenizer.decode(known).replace("</w>", " ")
            _warn_truncated(len(joined) + 2, size + 2, text)
        return [self.row(joined)]

    def row(self, tokens: list[Token]) -> list[Token]:
        """Return the tokens that fit in a row, with the start and end tokens and the padding."""
        start, end = map(Token, self._tokenizer.encode("").ids)
        size, pad = self._tokenization.length - 2, Token(self._tokenization.pad_id)
        return [start, *tokens[:size], end, *[pad] * (size - len(tokens))]

    def tokens(self, fragment: Fragment, embeddings: Embeddings | None) -> Iterator[Token]:
        for piece in embeddings.split(fragment.text) if embeddings else [fragment.text]:
            if isinstance(piece, str):
                yield from (Token(i, fragment.weight) for i in self.encode(piece))
            else:
                yield from (Token(i, fragment.weight, len(piece) - n) for n, i in enumerate(piece))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _prompt_ids(self, prompt: str) -> list[int]:
        prefix, limit = self._tokenization.prefix, self._tokenization.length
        encoding = self._tokenizer.encode(prefix + prompt + self._tokenization.suffix)
        tokens: list[int] = encoding.ids
        if len(tokens) <= limit:
            return tokens
        # As transformers cuts: CLIP keeps its end token, and a chat template loses its close.
        kept = limit - encoding.special_tokens_mask[-1]
        if self._tokenization.keeps_suffix:
            kept = limit - len(self.encode(self._tokenization.suffix))
        cut = max(encoding.offsets[kept][0] - len(prefix), 0)
        _warn_truncated(len(tokens), limit, prompt[cut:])
        return tokens[:kept] + tokens[len(tokens) - (limit - kept) :]


def in_chunks(passages: list[list[Token]], size: int, comma: int) -> list[list[Token]]:
    """Split each passage into chunks. A full one ends at a recent comma, to keep phrases whole."""
    chunks: list[list[Token]] = []
    for passage in passages:
        chunks.append([])
        for token in passage:
            if len(full := chunks[-1]) == size:
                recent = range(max(size - _COMMA_BACKTRACK, 0), size) if token.id != comma else ()
                end = max((at + 1 for at in recent if full[at].id == comma), default=size)
                chunks[-1:] = [full[:end], full[end:]]
            if len(chunks[-1]) + token.span > size >= token.span:
                chunks.append([])
            chunks[-1].append(token)
    return chunks[:-1] if len(chunks) > 1 and not chunks[-1] else chunks


def clip_tokenizer(folder: Path) -> Tokenizer:
    files = (str(folder / name) for name in ("vocab.json", "merges.txt"))
    tokenizer = Tokenizer(models.BPE.from_file(*files, unk_token=_END, end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Lowercase()]
    )
    words = pre_tokenizers.Split(Regex(_WORD), behavior="removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.add_special_tokens([_START, _END, _pad_token(folder)])
    markers = [(token, tokenizer.token_to_id(token)) for token in (_START, _END)]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_START} $A {_END}", special_tokens=markers
    )
    return tokenizer


def _pad_token(folder: Path) -> str:
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        config: Any = (folder / name).is_file() and json.loads((folder / name).read_bytes())
        if token := config and config.get("pad_token"):
            return str(token["content"] if isinstance(token, dict) else token)
    return _END


def pad_id(folder: Path) -> int:
    if (folder / "vocab.json").is_file():
        vocabulary = json.loads((folder / "vocab.json").read_bytes())
    else:
        vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    return int(vocabulary[_pad_token(folder)])


def _warn_truncated(length: int, limit: int, rest: str) -> None:
    shown = textwrap.wrap(rest.strip(), 80, max_lines=1, placeholder="...")
    warn(
        f"The prompt takes {length} tokens with its markers, and the model reads {limit}. "
        f"Left out: {shown[0] if shown else 'the closing markers'}"
    )
