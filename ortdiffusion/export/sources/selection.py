"""Which of the files in a network's folder hold its weights."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion.errors import ModelError
from ortdiffusion.hub import WEIGHT_SUFFIXES

_SHARD = re.compile(r"-(\d+)-of-(\d+)(?=\.)")
# diffusers once put the variant after the shard's number, and before `index`.
_LIBRARY_NAME = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)(\.(?P<variant>\w+))?"
    r"\.(?P<format>safetensors|bin)"
)
# The names that `from_pretrained` looks for: in diffusers, and else in transformers.
_LOADED = {
    True: ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    False: ("model.safetensors", "pytorch_model.bin"),
}


class WeightFiles(NamedTuple):
    names: list[str]
    loader_options: dict[str, Any] | None  # for `from_pretrained`, if it can take these files


def select_files(
    label: str,
    names: Collection[str],
    prefer_half: bool,
    is_diffusers: bool,
    read_json: Callable[[str], Any],
) -> WeightFiles:
    """Choose one variant in one format, and of its shards those that the index lists."""
    files = [name for name in names if name.lower().endswith(WEIGHT_SUFFIXES) and name[0] != "."]
    wholes = sorted({_SHARD.sub("", name) for name in files})
    if len(wholes) > 1 and not any(map(_LIBRARY_NAME.fullmatch, wholes)):
        # An index may give its shards any names.
        wholes += [name for name in _LOADED[is_diffusers] if f"{name}.index.json" in names]
    whole = _preferred(label, wholes, prefer_half)
    shards = [name for name in files if name != whole and _SHARD.sub("", name) == whole]
    match = _LIBRARY_NAME.fullmatch(whole)
    options = None
    if match and f"{match['stem']}.{match['format']}" in _LOADED[is_diffusers]:
        options = {"variant": match["variant"], "use_safetensors": match["format"] != "bin"}
    index = next((name for name in _index_names(whole) if name in names), None)
    # Where there are both, transformers takes the one file, and diffusers the index.
    takes_index = index and is_diffusers
    if whole in files and not (takes_index and shards):
        return WeightFiles([whole], None if takes_index else options)
    if index is None:
        return WeightFiles(_complete_set(label, shards), None)
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ModelError(f"In {label}, {index} has no weight_map. Restore that file.")
    listed = sorted(set(map(str, places.values())))
    if absent := [name for name in listed if name not in names]:
        raise _missing_shard(label, absent[0])
    is_known = is_diffusers or index == _index_names(whole)[0]  # transformers has one form
    return WeightFiles(listed, options if is_known else None)


def shards_beside(path: Path) -> list[Path]:
    """Return the whole set that a shard belongs to, or any other file alone."""
    if not (own := _SHARD.search(path.name)):
        return [path]
    start, end = re.escape(path.name[: own.start(1)]), re.escape(path.name[own.end(1) :])
    names = [n.name for n in path.parent.iterdir() if re.fullmatch(rf"{start}\d+{end}", n.name)]
    return [path.with_name(name) for name in _complete_set(f"The folder of {path.name}", names)]


def first_bytes(path: Path) -> bytes:
    """Read a file's start, and refuse what a failed download leaves in its place."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. Get Git LFS from git-lfs.com "
            "and run `git lfs install && git lfs pull` in that clone, or export it by its hub id."
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelError(
            f"{path} is a web page, saved in the file's place. Download the file with that "
            "page's download button, logged in if the site asks for it."
        )
    if not start:
        raise ModelError(f"{path} is empty. Get the file again.")
    return start


def _preferred(label: str, wholes: list[str], prefer_half: bool) -> str:
    matches = [match for name in wholes if (match := _LIBRARY_NAME.fullmatch(name))]
    variants = [None, "fp32", "fp16", "bf16"]
    if prefer_half:
        variants.insert(0, "fp16")
    if len(others := {match["variant"] for match in matches}) == 1:
        variants += others
    for variant in variants:
        for extension in ("safetensors", "bin"):
            for match in matches:
                if (match["variant"], match["format"]) == (variant, extension):
                    return match[0]
    if len(wholes) == 1:
        return wholes[0]
    if wholes:
        raise ModelError(
            f"{label} has several files of weights, and none under the usual name: "
            f"{', '.join(wholes)}. Export from a folder that has only the one you want."
        )
    raise ModelError(
        f"{label} has no weights (.safetensors, .bin or .gguf). Download the whole model, "
        "and if the files are cached, leave out --offline."
    )


def _index_names(whole: str) -> list[str]:
    match = _LIBRARY_NAME.fullmatch(whole)
    if not match or not match["variant"]:
        return [f"{whole}.index.json"]
    start, variant = f"{match['stem']}.{match['format']}", match["variant"]
    return [f"{start}.index.{variant}.json", f"{start}.{variant}.index.json"]


def _complete_set(label: str, shards: list[str]) -> list[str]:
    numbers = [match for name in shards if (match := _SHARD.search(name))]
    if len(counts := {match[2] for match in numbers}) > 1:
        raise ModelError(
            f"{label} has {len(counts)} sets of shards, and no index to say which one counts. "
            "Restore its index.json, or move the older shards away."
        )
    for number in range(1, int(numbers[0][2]) + 1):
        if number not in (int(match[1]) for match in numbers):
            raise _missing_shard(label, f"number {number} of {int(numbers[0][2])}")
    return sorted(shards)


def _missing_shard(label: str, name: str) -> ModelError:
    return ModelError(
        f"{label} lacks the shard {name}. Download it into the same folder; if the files are "
        "cached, leave out --offline."
    )
