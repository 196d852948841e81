"""Finding a source's licence files and model card, and reading which licence they state."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from huggingface_hub import metadata_load

from ortdiffusion.errors import first_line
from ortdiffusion.hub import WEIGHT_SUFFIXES, HubPath
from ortdiffusion.manifest import Licence
from ortdiffusion.messages import warn
from ortdiffusion.weights.formats import safetensors_metadata

_CARD = "readme.md"
_LICENCE_NAME = re.compile(r"(?<![a-z])(licen[cs]es?|copying|notice|use.policy)(?![a-z])", re.I)
_NOT_DOCUMENTS = (*WEIGHT_SUFFIXES, ".onnx", ".json", ".py", ".png", ".jpg", ".jpeg", ".webp")
# As in cc-by-nc-4.0, sai-nc-community, flux-1-dev-non-commercial-license and qwen-research.
_NON_COMMERCIAL_NAME = re.compile(
    r"(?<![a-z])nc(?![a-z])|non.?commercial|research|flux.*dev|apple-amlr|deepfloyd-if", re.I
)
_NON_COMMERCIAL_TITLE = re.compile(r"non.?commercial|research licen[cs]e", re.I)
_TITLE_LINES = 2  # further on, permissive licences mention non-commercial use too


@dataclass(frozen=True)
class Terms:
    """A source's licence, and the files that state it."""

    source: str
    files: dict[str, Path]  # by their paths in the source
    licence: Licence  # its link is a web address, or one of those paths
    is_inherited: bool = False  # from the model that it derives from, and not stated

    def warn(self) -> None:
        if self.licence.is_non_commercial:
            link, verb = self.licence.link, "comes under" if self.is_inherited else "states"
            warn(
                f"{self.source} {verb} a non-commercial licence ({self.licence.name}), which an "
                "export of it keeps. Read its terms before any commercial use"
                + (f": {self.files.get(link, link)}" if link else ".")
            )


def with_inherited(terms: Terms | None, source: str, known: Licence | None) -> Terms | None:
    """Return the terms under a non-commercial licence that is `known` to apply to the source."""
    if known is None or (terms and terms.licence.is_non_commercial):
        return terms
    if terms and terms.licence.name not in ("other", "unknown"):  # a derivative can't shed it
        known = replace(known, name=f"{terms.licence.name}, {known.name}")
    return replace(terms or Terms(source, {}, known), licence=known, is_inherited=True)


def documents_among(names: Iterable[str], path: str) -> list[str]:
    """Return the licence files and cards that apply to a file or folder of a repository.

    They are those in the folders that hold it, and the licence files of its own subfolders.
    """
    place, found = PurePosixPath(path), []
    for name in map(PurePosixPath, names):
        is_above = place.is_relative_to(name.parent)
        is_licence = _LICENCE_NAME.search(name.name) and name.suffix.lower() not in _NOT_DOCUMENTS
        is_card, is_below = name.name.lower() == _CARD, name.parent.parent == place
        if (is_above and is_card) or (is_licence and (is_above or is_below)):
            found.append(name)
    return [str(name) for name in sorted(found, key=lambda name: (len(name.parts), name))]


def read_terms(path: Path, label: str | None = None) -> Terms | None:
    """Return what a model's folder or file states, if anything. A file needs no label.

    What lies beside a file says nothing about it, unless both came from the hub.
    """
    root, place = _in_hub_cache(path) or (path, None)
    inside = place.path if place else ""
    label = label or (f"{place.repository}/{inside}" if place else path.name)
    depths = ("*/" * depth + "*" for depth in range(len(PurePosixPath(inside).parts) + 2))
    found = (file for pattern in depths for file in root.glob(pattern) if file.is_file())
    names = documents_among((file.relative_to(root).as_posix() for file in found), inside)
    files = {name: root / name for name in names}
    cards = [name for name in files if PurePosixPath(name).name.lower() == _CARD]
    texts = [name for name in files if name not in cards]
    in_cards = (_read_card(label, card, files) for card in reversed(cards))  # the nearest first
    licence = next(filter(None, in_cards), None) or _read_header(path)
    if not (licence or files):
        return None
    licence = licence or Licence("other" if texts else "unknown")
    # A subfolder's licence is only that network's.
    own = (
        name for name in texts if PurePosixPath(inside).is_relative_to(PurePosixPath(name).parent)
    )
    text = next((name for name in own if "licen" in name.lower()), None)
    link = licence.link or text
    is_limited = bool(_NON_COMMERCIAL_NAME.search(licence.name))
    if licence.name == "other" and (text := link if link in files else text):
        is_limited = bool(_NON_COMMERCIAL_TITLE.search(_title(files[text])))
    if place and link in files:
        link = f"https://huggingface.co/{place.repository}/blob/{place.revision}/{quote(link)}"
    return Terms(label, files, replace(licence, link=link, is_non_commercial=is_limited))


def _in_hub_cache(path: Path) -> tuple[Path, HubPath] | None:
    """Return the snapshot that holds a path, and where on the hub that path is."""
    for root in (path, *path.parents):
        cached = re.fullmatch(r"models--(.+?)--(.+)", root.parent.parent.name)
        if cached and root.parent.name == "snapshots":
            inside = "/".join(path.relative_to(root).parts)
            return root, HubPath("/".join(cached.groups()), root.name, inside)
    return None


def _read_card(label: str, card: str, files: dict[str, Path]) -> Licence | None:
    try:
        header = metadata_load(files[card]) or {}
    except Exception as error:  # YAML's errors, among others
        warn(
            f"Can't read a licence from the {card} of {label}: {first_line(error)}. The export "
            "keeps that file as it is."
        )
        return None
    identifier, name, link = (_text(header.get(f"license{k}")) for k in ("", "_name", "_link"))
    # `license_name` is meant for `license: other`, and mustn't hide a listed licence.
    names = dict.fromkeys(text for text in (identifier, name) if text not in ("", "other"))
    if not link.startswith(("https://", "http://")):
        link = beside if (beside := str(PurePosixPath(card).parent / link)) in files else ""
    return Licence(", ".join(names) or "other", link or None) if identifier or name else None


def _text(value: object) -> str:
    """Return a YAML value on one line. A card may list several licences."""
    texts = value if isinstance(value, list) else [value]
    return ", ".join(" ".join(text.split()) for text in texts if isinstance(text, str))


def _read_header(path: Path) -> Licence | None:
    """Return the licence that a safetensors file states under Stability AI's ModelSpec."""
    name = _text(safetensors_metadata(path).get("modelspec.license"))
    return Licence(name) if name else None


def _title(path: Path) -> str:
    lines = path.read_bytes().decode(errors="replace").splitlines()
    return " ".join([line for line in lines if line.strip()][:_TITLE_LINES])
