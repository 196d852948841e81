"""CLIP's tokenizer, from a folder that has its vocabulary and merges but no tokenizer.json."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

_START, _END = "<|startoftext|>", "<|endoftext|>"
_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"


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
        stated: Any = (folder / name).is_file() and json.loads((folder / name).read_bytes())
        if token := stated and stated.get("pad_token"):
            return str(token["content"] if isinstance(token, dict) else token)
    return _END


def pad_id(folder: Path) -> int:
    if (folder / "vocab.json").is_file():
        vocabulary = json.loads((folder / "vocab.json").read_bytes())
    else:
        vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    return int(vocabulary[_pad_token(folder)])
