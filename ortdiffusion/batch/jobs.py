"""Planning rows as jobs. An image's name hashes all that decides it, so a batch can resume."""

import functools
import hashlib
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortdiffusion import Request
from ortdiffusion.batch.cells import FIELDS, FILE_FIELDS
from ortdiffusion.batch.rows import Row
from ortdiffusion.errors import InputError
from ortdiffusion.files import map_files, slug

IMAGE_NAME = re.compile(r"[a-z0-9_-]+-[0-9a-f]{16}(-[0-9]+)?\.(png|flagged)")
LORA_TAG = re.compile(r"<(?:lora|lyco):\s*+([^<>:]*+)", re.IGNORECASE)


@dataclass(slots=True)
class Job:
    line: int
    options: dict[str, Any]
    columns: dict[str, Any]
    stem: str = ""
    error: str | None = None

    @property
    def images(self) -> list[str]:
        return image_names(self.stem, self.options.get("count", 1)) if self.stem else []

    @property
    def files(self) -> list[str]:
        """The names that it may have in the folder of images."""
        return [*self.images, *map(flag_name, self.images)]


def flag_name(image: str) -> str:
    """Return the name of the empty file that stands in a flagged image's place."""
    return f"{image.removesuffix('.png')}.flagged"


def image_seeds(options: Mapping[str, Any]) -> list[int]:
    return [(options["seed"] + offset) % 2**64 for offset in range(options.get("count", 1))]


def image_names(stem: str, count: int) -> list[str]:
    return [f"{stem}{f'-{number}' * (number > 1)}.png" for number in range(1, count + 1)]


def plan_jobs(
    rows: Iterable[Row], defaults: Mapping[str, Any], models: list[str], lora_folder: Path | None
) -> Iterator[Job]:
    """Yield a job for each row. `models` holds the models' fingerprints."""
    repeats: Counter[bytes] = Counter()
    hashes = _FileHashes(lora_folder)
    for row in rows:
        # By its prompt alone, so that a row keeps its seed when it moves or its settings change.
        prompt = _digest(row.options.get("prompt"))
        seed = int.from_bytes(_digest([prompt.hex(), repeats[prompt]])[:4], "big")
        repeats[prompt] += 1
        job = Job(row.line, row.options, row.columns, error=row.error)
        try:
            if job.error is None:
                fields = {**defaults, **row.options}
                if fields.get("seed") is None:
                    fields["seed"] = seed
                job.options = _stated_options(Request(**fields))
                key = _digest([models, hashes.in_place_of_paths(job.options)])
                letters = unicodedata.normalize("NFKD", job.options["prompt"][:200])
                job.stem = f"{slug(letters.encode('ascii', 'ignore').decode())}-{key.hex()}"
        except InputError as error:
            job.options, job.error = {"prompt": str(row.options["prompt"])[:1000]}, str(error)
        yield job


def with_files(options: Mapping[str, Any], change: Callable[[str], Any]) -> dict[str, Any]:
    return {n: map_files(v, change) if n in FILE_FIELDS else v for n, v in options.items()}


def _stated_options(request: Request) -> dict[str, Any]:
    """Return the fields that aren't at their default, so that a new field changes no name."""
    stated = {name: v for name, v in vars(request).items() if v != FIELDS[name].default}
    return with_files(stated, _absolute)


def _absolute(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError("In a batch, pictures must be files. Save them, and give their paths.")
    return str(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:8]


class _FileHashes:
    def __init__(self, lora_folder: Path | None) -> None:
        self._hash = functools.cache(_file_hash)
        found = sorted(lora_folder.rglob("*")) if lora_folder else []
        self._loras = {p.stem.lower(): str(p) for p in found if p.suffix.lower() == ".safetensors"}

    def in_place_of_paths(self, options: dict[str, Any]) -> list[Any]:
        tags = (name.strip().lower() for name in LORA_TAG.findall(options["prompt"]))
        paths = (self._loras.get(name.removesuffix(".safetensors")) for name in tags)
        # An embedding's name is its word.
        words = [Path(path).stem for path in options.get("embedding", ())]
        return [with_files(options, self._hash), [p and self._hash(p) for p in paths], words]


def _file_hash(path: str) -> str:
    if not os.path.isfile(path):  # noqa: PTH113 (False for impossible names too)
        raise InputError(f"There is no file {path}. Paths start from the prompt file's folder.")
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check it.") from error
