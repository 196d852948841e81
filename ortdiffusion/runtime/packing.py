"""Writing the smallest folder that runs an export on one provider, with a model card."""

import dataclasses
import os
import re
import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from urllib.parse import quote

from ortdiffusion.errors import InputError, ModelError, size_text
from ortdiffusion.files import check_writable, folder_written_whole, writing_to
from ortdiffusion.manifest import (
    GRAPH_FILE,
    GUIDED_GRAPH_FILE,
    KERNELS_VARIANT,
    LICENCES_FOLDER,
    LORA_VARIANT,
    VAE_ENCODER,
    VALIDATION_IMAGE,
    Licence,
    Manifest,
    is_licence_file,
    is_source,
)
from ortdiffusion.messages import option, warn
from ortdiffusion.runtime.engine.providers import PROVIDERS, Provider, providers_for
from ortdiffusion.runtime.engine.selection import (
    automatic_choices,
    choose_provider,
    find_provider,
    name_of,
)
from ortdiffusion.runtime.library import is_export, locate
from ortdiffusion.runtime.model import file_to_open, runs_in_stages

CARD_FILE = "README.md"
_UNKNOWN = Licence("unknown")
# The keywords of `generate` that put each kind of add-on to use.
_ADD_ON_KEYWORDS = {
    "controlnet": ', controlnet="OWNER/NAME", control_image="map.png"',
    "ip-adapter": ', ip_adapter="OWNER/NAME", ip_image="photo.png"',
    "upscaler": ', hires=2, upscaler="OWNER/NAME"',
}
# The hub refuses a card whose `license` it doesn't list. These are the usual ones for such models.
_HUB_LICENCE = re.compile(
    r"apache-2\.0|mit|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|a?gpl-3\.0|unlicense"
    r"|openrail(\+\+)?|creativeml-openrail-m|unknown|other"
)
_VARIANTS = {LORA_VARIANT, KERNELS_VARIANT, *(r.variant for r in PROVIDERS.values() if r.variant)}
_VARIANT_SUFFIX = re.compile(rf"\.({'|'.join(_VARIANTS)})(?=\.onnx$)")


def pack_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    provider: str = "auto",
    text_only: bool = False,
) -> Path:
    """Copy what one provider needs of an export to a new folder, with a model card.

    `model` is named as for `Pipeline`. The provider needn't be installed, and "auto" is the one
    that would run the model here. `text_only` leaves out the encoders that read images.
    """
    destination = Path(os.path.expanduser(output))  # noqa: PTH111 (leaves an unknown ~user alone)
    _check_is_free(destination)
    named = None if provider == "auto" else _row(provider)
    folder = locate(model)
    manifest = _read(folder, text_only)
    row = named or _automatic_row(manifest)
    _check_runs(folder, manifest, row)
    packed = _for_provider(manifest, row)
    packed.check_files(folder, hashes=True)
    with writing_to(destination), folder_written_whole(destination.resolve()) as partial:
        for name in packed.files:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, partial / name)
        packed.write(partial)
        # The manifest doesn't list the card, which is the owner's to edit.
        card = "\n\n".join(_card_paragraphs(packed, destination.resolve().name, row)) + "\n"
        (partial / CARD_FILE).write_bytes(card.encode(errors="replace"))
    _warn_of_licences(packed, folder)
    return destination


def _check_is_free(destination: Path) -> None:
    with writing_to(destination):
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise InputError(
                f"{destination} already exists, and a pack replaces nothing. "
                f"Choose another folder as {option('output')}.",
                field="output",
            )
    check_writable(destination.resolve().parent)


def _read(folder: Path, text_only: bool) -> Manifest:
    """Return the manifest, less the parts and files that aren't wanted or have been deleted."""
    if not is_export(folder):
        raise ModelError(
            f"{folder} was exported by optimum-onnx, and can't be packed. "
            "Export its source with `ortdiffusion export`."
        )
    manifest = Manifest.read(folder)
    is_encoder_needed = not manifest.add_on and VAE_ENCODER in manifest.require_recipe(folder).needs
    if text_only and (manifest.add_on or is_encoder_needed):
        cause = f"{folder.name} is an inpainting model, which always needs its {VAE_ENCODER}"
        if manifest.add_on:
            cause = f"The {manifest.title} {folder.name} needs all of its parts to read an image"
        raise InputError(f"{cause}. Leave out {option('text_only')}.", field="text_only")
    has_encoder = (folder / VAE_ENCODER).exists()
    if is_encoder_needed and not has_encoder:
        raise ModelError(f"{folder} has no {VAE_ENCODER}. Copy or export the model again.")
    unwanted = {VALIDATION_IMAGE}
    if text_only or not (has_encoder or manifest.add_on):
        unwanted |= {VAE_ENCODER, *manifest.with_role("vision")}
    files = manifest.expected_files(lambda top: top not in unwanted and (folder / top).exists())
    parts = {name: part for name, part in manifest.parts.items() if name not in unwanted}
    return dataclasses.replace(manifest, parts=parts, files=files)


def _row(name: str) -> Provider:
    """Return the table's row: `find_provider` would settle what a catalog is on this machine."""
    return PROVIDERS.get(name_of(name)) or find_provider(name)


def _automatic_row(manifest: Manifest) -> Provider:
    usable = automatic_choices(manifest.parts.values())
    only = manifest.packed_for or (usable[0] if len(usable) == 1 else None)
    return _row(only or choose_provider("auto", usable, for_qdq=manifest.has_qdq).name)


def _check_runs(folder: Path, manifest: Manifest, provider: Provider) -> None:
    if provider.name in (usable := providers_for(manifest.parts.values())):
        return
    problem = (
        f"{folder.name} runs on {', '.join(usable)}, not on {provider.name}. Give "
        f"{option('provider')} one of those, or export it with another --precision or --target."
    )
    if manifest.packed_for:
        problem = (
            f"{folder.name} is itself a pack, for {manifest.packed_for}. "
            f"Pack the whole export for {provider.name}."
        )
    raise InputError(problem, field="provider")


def _for_provider(manifest: Manifest, provider: Provider) -> Manifest:
    rows = [PROVIDERS[name] for name in provider.candidates] or [provider]
    opened = {name for row in rows for name in _opened_graphs(manifest, row)}
    files = {n: r for n, r in manifest.files.items() if n in opened or not n.endswith(".onnx")}
    parts = {
        name: dataclasses.replace(
            part,
            providers=part.providers | {part.precision: [provider.name]},
            has_stages=any(runs_in_stages(part, row) for row in rows),
        )
        for name, part in manifest.parts.items()
    }
    return dataclasses.replace(
        manifest, parts=parts, files=files, providers=[provider.name], packed_for=provider.name
    )


def _opened_graphs(manifest: Manifest, provider: Provider) -> Iterator[str]:
    """Yield each graph's file that some request opens on this provider."""
    for name in manifest.files:
        part, _, file = _VARIANT_SUFFIX.sub("", name).partition("/")
        if part not in manifest.parts or not file.endswith(".onnx"):
            continue
        is_whole = file in (GRAPH_FILE, GUIDED_GRAPH_FILE)
        if is_whole != runs_in_stages(manifest.parts[part], provider):
            # The machine that gets the pack may or may not have the kernels.
            for choice in product((False, True), (False, provider.name == "cpu")):
                yield f"{part}/{file_to_open(manifest, part, file, provider, *choice)}"


def _warn_of_licences(manifest: Manifest, folder: Path) -> None:
    for source, licence in manifest.licences.items():
        if licence.is_non_commercial:
            warn(f"{source} states a non-commercial licence, {licence.name}.")
    if not (folder / LICENCES_FOLDER).exists():
        warn(
            f"{folder.name} holds no licence or model card of its source, so neither does the "
            "pack. Check the source's terms before you publish it."
        )


def _licences(manifest: Manifest) -> dict[str, Licence]:
    """Return the licence of every source, with "unknown" for those that have none recorded."""
    sources = dict.fromkeys(name for part in manifest.parts.values() for name in part.sources)
    unrecorded = [s for s in sources if not any(is_source(key, s) for key in manifest.licences)]
    return manifest.licences | dict.fromkeys(unrecorded, _UNKNOWN)


def _front_matter(manifest: Manifest, licences: list[Licence]) -> str:
    from huggingface_hub import ModelCardData

    data = ModelCardData(
        library_name="ortdiffusion",
        pipeline_tag="text-to-image" if manifest.kind == "text-to-image" else "image-to-image",
        tags=["onnx", "onnxruntime", "ortdiffusion", *([manifest.kind] if manifest.add_on else [])],
    )
    if manifest.revision:  # only a source on the hub has one
        data.base_model = "/".join(manifest.source.split("/")[:2])
    names = list(dict.fromkeys(licence.name.lower() for licence in licences))
    if len(names) == 1 and _HUB_LICENCE.fullmatch(names[0]):
        data.license = names[0]
    else:
        words = re.findall(r"[a-z0-9.]+", " and ".join(names).replace("++", " plus plus"))
        data.license, data.license_name = "other", "-".join(words) or None
        if len(names) == 1 and (link := licences[0].link or "").startswith("https://"):
            data.license_link = _address(link)
    return data.to_yaml()


def _card_paragraphs(manifest: Manifest, name: str, provider: Provider) -> Iterator[str]:
    licences = _licences(manifest)
    size = size_text(sum(record.size for record in manifest.files.values()))
    yield f"---\n{_front_matter(manifest, list(licences.values()))}\n---"
    yield f"# {_text(name)}"
    yield (
        f"This is {_text(manifest.source)}, converted to ONNX in {_text(manifest.precision)} and "
        f"packed for ONNX Runtime's {_text(provider.name)} provider. It takes {size}, and runs "
        "without PyTorch."
    )
    if manifest.description:
        yield _text(manifest.description)
    yield from _usage(manifest, provider)
    yield "## Licence"
    yield "\n".join(f"- {_text(s)}: {_describe(licence)}" for s, licence in licences.items())
    if any(map(is_licence_file, manifest.files)):
        yield f"The sources' own licence files and model cards are in `{LICENCES_FOLDER}/`."


def _usage(manifest: Manifest, provider: Provider) -> Iterator[str]:
    extra = f" with its `{provider.extra}` extra" if provider.extra else ""
    opening, keywords = '"OWNER/NAME"', ""
    if manifest.kind == "refiner":
        opening = '"BASE-MODEL", refiner="OWNER/NAME"'
    elif manifest.kind == "inpainting":
        keywords = ', image="photo.png", mask="mask.png"'
    elif add_on := manifest.add_on:
        opening, keywords = '"BASE-MODEL"', _ADD_ON_KEYWORDS[add_on.kind]
        keywords += ', control_mode="MODE"' if add_on.modes else ""
    yield "## How to use it"
    yield (
        f"Install the `ortdiffusion` package{extra}. In place of `OWNER/NAME`, write this "
        "repository's id or this folder's path."
    )
    yield (
        "```python\nfrom ortdiffusion import Pipeline\n\n"
        f"with Pipeline({opening}) as pipe:\n"
        f'    pipe.generate("a dog"{keywords}).save("dog.png")\n```'
    )
    if manifest.add_on:
        suits = (
            f"any export of the {_text(manifest.family)} family"
            if manifest.family
            else "any export that it fits"
        )
        yield f"This {manifest.title} generates nothing alone. `BASE-MODEL` is {suits}."
        if modes := manifest.add_on.modes:
            yield f"`MODE` says what the image shows: {_text(', '.join(modes))}."
    elif VAE_ENCODER not in manifest.parts:
        yield "It has no VAE encoder, so it can't start from an image."
    elif manifest.most_references:
        yield 'To edit an image, describe the change and add `reference="photo.png"`.'


def _describe(licence: Licence) -> str:
    if licence.name == _UNKNOWN.name:
        return "no licence is recorded. Check its terms before you use or share this model."
    name = _text(licence.name)
    linked = f"[{name}]({_address(licence.link)})" if licence.link else name
    return f"{linked}, a non-commercial licence." if licence.is_non_commercial else f"{linked}."


def _text(text: str) -> str:
    """Escape Markdown and HTML, and keep to one line. A model's text may come from anyone."""
    return re.sub(r"[\\`*_~\[\]<>&#|$]", r"\\\g<0>", " ".join(text.split()))


def _address(link: str) -> str:
    is_web = link.startswith(("https://", "http://"))
    return quote(link, safe="/:?&=#%+@" if is_web else "/", errors="replace")
