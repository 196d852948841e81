"""A batch's folder: its images, results.jsonl and the gallery's static pages."""

import itertools
import json
import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from html import escape
from pathlib import Path
from typing import Any

import filelock
from PIL import Image

from ortdiffusion.batch.jobs import IMAGE_NAME, RowJob, flag_name, image_seeds, with_files
from ortdiffusion.errors import InputError
from ortdiffusion.files import PARTIAL_FILES, files_text, written_whole
from ortdiffusion.messages import option
from ortdiffusion.options import FILE_FIELDS

RESULTS_FORMAT = 1
RESULTS_FILE = "results.jsonl"
_ELSEWHERE = f"another {option('output')}"
_PNG_START, _PNG_END = b"\x89PNG", b"\0\0\0\0IEND\xaeB`\x82"

_ROWS_A_PAGE = 500
_PAGE_START = '<!doctype html>\n<meta name="generator" content="ortdiffusion">\n'
_PAGE_HEAD = """<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src 'self' file:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --card: #8881; --faint: #777; }
body { font: 15px/1.4 system-ui, sans-serif; margin: 0 auto; max-width: 1500px; padding: 24px; }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere; }
header p, small { color: var(--faint); }
header p { margin: 2px 0 16px; }
nav { display: flex; flex-wrap: wrap; gap: 4px 12px; margin: 16px 0; }
main { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); }
figure { background: var(--card); border-radius: 10px; margin: 0; overflow: hidden; }
img, .gap { aspect-ratio: 1; box-sizing: border-box; display: block; width: 100%; }
img { background: white; object-fit: contain; }
.gap { align-content: center; background: var(--card); color: var(--faint); overflow: auto;
       overflow-wrap: anywhere; padding: 16px; text-align: center; }
.failed { background: #d332; color: #d33; }
figcaption { overflow-wrap: anywhere; padding: 10px 12px; }
figcaption p { margin: 0 0 4px; max-height: 7em; overflow: auto; white-space: pre-wrap; }
small { display: block; font-size: 12px; max-height: 7em; overflow: auto; }
</style>
"""


class Folder:
    """A batch's output folder, and which of its rows' files are there."""

    def __init__(self, path: Path, prompt_file: Path) -> None:
        self.path, self._prompt_file = path.absolute(), prompt_file.absolute()
        self.images, self._superseded = self.path / "images", self.path / "superseded"
        self.present: set[str] = set()  # the names of the whole files in `images`

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._check_no_foreign_files()
        self.images.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(self.path / ".lock", blocking=False):
                self._clear_leftovers()
                self.present = {n for n in _names(self.images) if is_whole(self.images / n)}
                yield
                self._clear_leftovers()
        except filelock.Timeout:
            raise InputError(
                f"Another batch is writing {self.path}. Wait for it, or use {_ELSEWHERE}.",
                field="output",
            ) from None

    def is_done(self, job: RowJob) -> bool:
        """Return True if each of the job's images is there, or was flagged."""
        either = ((name, flag_name(name)) for name in job.images)
        return job.error is None and not any(map(self.present.isdisjoint, either))

    def flagged_seeds(self, job: RowJob) -> list[int]:
        flags = [flag_name(name) in self.present for name in job.images]
        if not any(flags) or not self.is_done(job):
            return []
        return list(itertools.compress(image_seeds(job.options), flags))

    def note_written(self, job: RowJob, files: Iterable[str]) -> None:
        self.present.difference_update(job.files)
        self.present.update(files)

    def restore(self, jobs: list[RowJob]) -> None:
        """Bring back the images of rows that are again as they once were."""
        if kept := _names(self._superseded) - self.present:
            kept.intersection_update(name for job in jobs for name in job.files)
            inputs = _inputs(jobs) if kept else set()
            for path in filter(is_whole, (self._superseded / name for name in kept)):
                move = shutil.copyfile if _identity(path) in inputs else os.replace
                move(path, self.images / path.name)
                self.present.add(path.name)

    def set_aside_others(self, jobs: list[RowJob]) -> None:
        """Move the images that no row gives to `superseded`, except those that a row reads."""
        others = _names(self.images).difference(name for job in jobs for name in job.files)
        inputs = _inputs(jobs) if others else set()
        for name in others:
            if inputs.isdisjoint(map(_identity, (self.images / name, self._superseded / name))):
                self._superseded.mkdir(exist_ok=True)
                (self.images / name).replace(self._superseded / name)

    def write_lists(self, jobs: list[RowJob]) -> None:
        with written_whole(self.path / RESULTS_FILE) as file:
            for job in jobs:
                text = json.dumps(self._entry(job), ensure_ascii=False)
                # Some readers would end the line at these.
                for separator in "\x85\u2028\u2029":
                    text = text.replace(separator, f"\\u{ord(separator):04x}")
                file.write(f"{text}\n".encode(errors="backslashreplace"))
        counts = Counter(map(self._status, jobs))
        totals = {status: counts[status] for status in ("done", "flagged", "pending", "failed")}
        _write_pages(self.path, self._prompt_file.name, totals, map(self._entry, jobs))

    def _status(self, job: RowJob) -> str:
        if self.is_done(job):
            return "flagged" if self.flagged_seeds(job) else "done"
        return "failed" if job.error else "pending"

    def _entry(self, job: RowJob) -> dict[str, Any]:
        status = self._status(job)
        images = job.images if status in ("done", "flagged") else []
        return {
            "format_version": RESULTS_FORMAT,
            "line": job.line,
            "status": status,
            "images": [f"images/{name}" for name in images if flag_name(name) not in self.present],
            "request": with_files(job.options, lambda path: Path(path).name),
            "columns": job.columns,
            "error": job.stored_error(self._prompt_file.parent),
            **({"flagged_seeds": self.flagged_seeds(job)} if status == "flagged" else {}),
        }

    def _check_no_foreign_files(self) -> None:
        results, version = self.path / RESULTS_FILE, None
        if results.exists():
            with results.open("rb") as file, suppress(ValueError, AttributeError):
                version = json.loads(file.readline()).get("format_version")
        if isinstance(version, int) and version > RESULTS_FORMAT:
            raise InputError(f"{results} has the newer format {version}. Upgrade ortdiffusion.")
        foreign = [results] if results.exists() and version != RESULTS_FORMAT else []
        for path in foreign + [p for p in _pages_in(self.path) if not _is_our_page(p)]:
            cause = f"{path} isn't a batch's, so it is never replaced."
            raise InputError(f"{cause} Use {_ELSEWHERE}.", field="output")

    def _clear_leftovers(self) -> None:
        for folder in (self.path, self.images):
            for path in folder.glob(PARTIAL_FILES):
                path.unlink(missing_ok=True)


def is_whole(path: Path) -> bool:
    """Return True if an image or its flag is there. A copy that was cut short doesn't count."""
    if path.suffix != ".png":
        return path.exists()
    try:
        with path.open("rb", buffering=0) as file:
            start = file.read(len(_PNG_START))
            file.seek(-len(_PNG_END), os.SEEK_END)
            if (start, file.read()) != (_PNG_START, _PNG_END):
                with Image.open(file) as image:  # another program may have saved it again
                    image.verify()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False
    return True


def _inputs(jobs: list[RowJob]) -> set[tuple[int, int] | None]:
    return set(map(_identity, {path for job in jobs for path in job.inputs})) - {None}


def _identity(path: str | Path) -> tuple[int, int] | None:
    """Return what is equal for all paths to one file, or None if there is no such file."""
    try:
        status = Path(path).expanduser().stat()
    except (OSError, ValueError, RuntimeError):
        return None
    return status.st_dev, status.st_ino


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*") if IMAGE_NAME.fullmatch(path.name)}


def _pages_in(folder: Path) -> list[Path]:
    return [p for p in folder.glob("index*.html") if re.fullmatch(r"index(-\d+)?\.html", p.name)]


def _is_our_page(page: Path) -> bool:
    with page.open("rb") as file:
        return file.read(len(_PAGE_START)) == _PAGE_START.encode()


def _write_pages(
    folder: Path, title: str, totals: Mapping[str, int], entries: Iterator[dict[str, Any]]
) -> None:
    count = max(math.ceil(sum(totals.values()) / _ROWS_A_PAGE), 1)
    names = ["index.html", *(f"index-{number}.html" for number in range(2, count + 1))]
    summary = ", ".join(f"{number:,} {status}" for status, number in totals.items() if number)
    heading = f"<title>{escape(title)}</title>\n<header><h1>{escape(title)}</h1>"
    for index, name in enumerate(names):
        rows = itertools.islice(entries, _ROWS_A_PAGE)
        cards, links = "\n".join(c for row in rows for c in _cards(row)), _links(names, index)
        body = f"{heading}<p>{summary}</p></header>{links}\n<main>\n{cards}\n</main>{links}\n"
        with written_whole(folder / name) as file:
            file.write((_PAGE_START + _PAGE_HEAD + body).encode(errors="replace"))
    for stale in _pages_in(folder):
        if stale.name not in names:
            stale.unlink()


def _links(names: list[str], here: int) -> str:
    near = range(max(here - 5, 0), min(here + 6, len(names)))
    shown = sorted({*near, *range(0, len(names), max(len(names) // 20, 1)), len(names) - 1})
    links = (f"<b>{n + 1}</b>" if n == here else f'<a href="{names[n]}">{n + 1}</a>' for n in shown)
    return f"<nav>Page {''.join(links)}</nav>" if len(names) > 1 else ""


def _cards(entry: dict[str, Any]) -> Iterator[str]:
    request = dict(entry["request"])
    prompt = escape(request.pop("prompt", ""))
    request.pop("count", None)
    request |= {name: files_text(request[name]) for name in FILE_FIELDS if request.get(name)}

    def card(content: str, settings: dict[str, Any]) -> str:
        pairs = [("line", entry["line"]), *settings.items(), *entry["columns"].items()]
        details = " · ".join(escape(f"{name}:\xa0{_text(value)}") for name, value in pairs)
        caption = f'<p dir="auto">{prompt}</p><small>{details}</small>'
        return f"<figure>{content}<figcaption>{caption}</figcaption></figure>"

    paths, flagged = map(escape, entry["images"]), entry.get("flagged_seeds", [])
    is_generated = entry["images"] or flagged
    for seed in image_seeds(entry["request"]) if is_generated else ():
        if seed in flagged:
            content = '<div class="gap">Flagged as unsafe, and withheld</div>'
        else:
            path = next(paths)
            content = f'<a href="{path}"><img src="{path}" alt="{prompt}" loading="lazy"></a>'
        yield card(content, request | {"seed": seed})
    if not is_generated:
        note = escape(entry["error"] or "Not generated yet")
        yield card(f'<div class="gap {entry["status"]}">{note}</div>', request)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
