"""The contact sheet: static pages, with no scripts."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from ortdiffusion.batch.jobs import image_seeds
from ortdiffusion.files import files_text, written_whole
from ortdiffusion.options import FILE_FIELDS

_ROWS_A_PAGE = 500
_START = '<!doctype html>\n<meta name="generator" content="ortdiffusion">\n'
_HEAD = """<html lang="en">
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


def pages_in(folder: Path) -> list[Path]:
    return [p for p in folder.glob("index*.html") if re.fullmatch(r"index(-\d+)?\.html", p.name)]


def is_our_page(page: Path) -> bool:
    with page.open("rb") as file:
        return file.read(len(_START)) == _START.encode()


def write_pages(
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
            file.write((_START + _HEAD + body).encode(errors="replace"))
    for stale in pages_in(folder):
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

    def card(picture: str, settings: dict[str, Any]) -> str:
        facts = [("line", entry["line"]), *settings.items(), *entry["columns"].items()]
        details = " · ".join(escape(f"{name}:\xa0{_text(value)}") for name, value in facts)
        caption = f'<p dir="auto">{prompt}</p><small>{details}</small>'
        return f"<figure>{picture}<figcaption>{caption}</figcaption></figure>"

    paths, flagged = map(escape, entry["images"]), entry.get("flagged_seeds", [])
    is_drawn = entry["images"] or flagged
    for seed in image_seeds(entry["request"]) if is_drawn else ():
        if seed in flagged:
            picture = '<div class="gap">Flagged as unsafe, and withheld</div>'
        else:
            path = next(paths)
            picture = f'<a href="{path}"><img src="{path}" alt="{prompt}" loading="lazy"></a>'
        yield card(picture, request | {"seed": seed})
    if not is_drawn:
        note = escape(entry["error"] or "Not drawn yet")
        yield card(f'<div class="gap {entry["status"]}">{note}</div>', request)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
