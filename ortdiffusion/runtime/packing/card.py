"""A pack's model card, as the Hugging Face hub reads it."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from ortdiffusion.errors import size_text
from ortdiffusion.manifest import (
    LICENCES_FOLDER,
    VAE_ENCODER,
    Licence,
    Manifest,
    is_licence_file,
    is_source,
)
from ortdiffusion.runtime.providers.table import Provider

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


def model_card(manifest: Manifest, name: str, provider: Provider) -> str:
    licences = _licences(manifest)
    body = "\n\n".join(_paragraphs(manifest, name, provider, licences))
    return f"---\n{_front_matter(manifest, list(licences.values()))}\n---\n\n{body}\n"


def _licences(manifest: Manifest) -> dict[str, Licence]:
    """Return the licence of every source, with "unknown" for those that have none recorded."""
    sources = dict.fromkeys(each for part in manifest.parts.values() for each in part.sources)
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


def _paragraphs(
    manifest: Manifest, name: str, provider: Provider, licences: dict[str, Licence]
) -> Iterator[str]:
    size = size_text(sum(record.size for record in manifest.files.values()))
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
        yield f"This {manifest.title} draws nothing alone. `BASE-MODEL` is {suits}."
        if modes := manifest.add_on.modes:
            yield f"`MODE` says what the picture shows: {_text(', '.join(modes))}."
    elif VAE_ENCODER not in manifest.parts:
        yield "It has no VAE encoder, so it can't start from an image."
    elif manifest.most_references:
        yield 'To edit a picture, describe the change and add `reference="photo.png"`.'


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
