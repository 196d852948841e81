"""What makes an image again: its fields, command and Python, or the settings in its record."""

import shlex
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from PIL import Image

from ortdiffusion import Capabilities, Request, Result, Settings, Upscaled, list_add_ons
from ortdiffusion.aliases import RESIZERS, upscaler_name
from ortdiffusion.errors import InputError
from ortdiffusion.files import file_name, map_files
from ortdiffusion.messages import as_flag
from ortdiffusion.options import FIELDS, FILE_FIELDS, option_name
from ortdiffusion.request import DEFAULTS
from ortdiffusion.serve.fields import IMAGE_FIELDS, VALUE_FIELDS
from ortdiffusion.serve.jobs.add_ons import KINDS
from ortdiffusion.serve.jobs.work import ServedModel, ServedModels

_OUTPUT = "result.png"
_NO_EFFECT = DEFAULTS | {"guidance_end": 1}
_DEPENDENTS = {"controlnet": "control_", "ip_adapter": "ip_"}  # how their fields' names start
# The fields whose numbers JavaScript may round, and which answers therefore give as text.
_LONG = [name for name, row in FIELDS.items() if row.limits and row.limits[1] > 2**53]


def plain_settings(request: Request, capabilities: Capabilities) -> dict[str, Any]:
    """Return the fields that have an effect, as the JSON that POST /v1/jobs takes."""
    settings: dict[str, Any] = {}
    for name in capabilities.fields:
        if name in VALUE_FIELDS and (value := getattr(request, name)) not in (
            None,
            _NO_EFFECT[name],
        ):
            if FIELDS[name].add_on:
                value = map_files(value, lambda folder: PurePath(folder).name)
            settings[name] = list(value) if isinstance(value, tuple) else value
    return settings | {name: str(settings[name]) for name in _LONG if name in settings}


def to_generate(result: Result, model: str, capabilities: Capabilities) -> dict[str, Any]:
    """Return the part of an `image` event that tells how to generate the image again."""
    settings, files = plain_settings(result.request, capabilities), {}
    options = settings | {name: int(settings[name]) for name in _LONG if name in settings}
    for name in IMAGE_FIELDS:
        if images := getattr(result.request, name):
            numbers = [f"-{n + 1}" for n in range(len(images))] if FIELDS[name].is_list else [""]
            files[name] = [f"{name.replace('_', '-')}{number}.png" for number in numbers]
            options[name] = files[name] if FIELDS[name].is_list else files[name][0]
    prompt = str(options.pop("prompt"))
    setup = {"refiner": capabilities.refiner} if "refiner_start" in options else {}
    flags = [word for name, value in (setup | options).items() for word in _flag(name, value)]
    words = [*_flag("model", model), *flags, "-o", _OUTPUT]
    words = [*words, "--", prompt] if prompt.startswith("-") else [prompt, *words]
    setup |= {"lora_folder": "models/loras"} if capabilities.loras else {}
    setup |= {"embedding_folder": "models/embeddings"} if capabilities.embeddings else {}
    opening = ", ".join([repr(model), *(f"{name}={value!r}" for name, value in setup.items())])
    lines = [
        "from ortdiffusion import Pipeline",
        "",
        f"with Pipeline({opening}) as pipe:",
        "    result = pipe.generate(",
        f"        {prompt!r},",
        *(f"        {name}={value!r}," for name, value in options.items()),
        "    )",
        f"    result.save({_OUTPUT!r})",
    ]
    code = {"command": shlex.join(["ortdiffusion", "generate", *words]), "python": "\n".join(lines)}
    return {"model": model, "seed": settings["seed"], "settings": settings, "files": files} | code


def to_upscale(result: Upscaled, upscaler: str, scale: float) -> dict[str, Any]:
    """Return the part of an `image` event that tells how to upscale the image again."""
    origin: dict[str, Any] = dict.fromkeys(("model", "seed", "command", "python"))
    if upscaler not in RESIZERS and scale == result.scale:  # the command does no resizing
        words = ["ortdiffusion", "upscale", "image.png", *_flag("model", upscaler), "-o", _OUTPUT]
        call = f"upscale('image.png', {upscaler!r}).save({_OUTPUT!r})"
        origin["command"] = shlex.join(words)
        origin["python"] = f"from ortdiffusion import upscale\n\n{call}"
    settings = {"upscaler": upscaler, "scale": scale}
    return origin | {"settings": settings, "files": {"image": ["image.png"]}}


def _flag(name: str, value: Any) -> Iterator[str]:
    """Yield the words that set an option on the command line."""
    if isinstance(value, bool):
        yield as_flag(name, str(value))
        return
    if isinstance(value, list) and not FIELDS[name].is_list:
        value = ",".join(map(str, value))
    for item in value if isinstance(value, list) else [value]:
        text = ":".join(map(str, item)) if isinstance(item, list) else str(item)  # NAME:SCALE
        yield from [f"{as_flag(name)}={text}"] if text[:1] == "-" else [as_flag(name), text]


def recorded(models: ServedModels, selected: ServedModel, image: Image.Image) -> dict[str, Any]:
    """Return the answer of POST /v1/settings."""
    try:
        record = Settings.of_image(image)
    except InputError as error:
        return {"settings": None, "warnings": [{"message": str(error), "param": "image"}]}
    model = models.named(record.model) if record.model in models else selected
    able, files = model.pipeline.capabilities(), record.files
    request, unhonoured = record.request_for(model.info)
    settings = plain_settings(request, able)
    warnings = [
        (f"This setting can't be honoured: {key}: {str(value)[:60]}", option_name(key))
        for key, value in unhonoured.items()
    ]
    for name, had, has in (
        ("model", record.model, model.name),
        ("refiner", record.refiner, able.refiner),
    ):
        if had and had != has:
            cause = f"It was made with the {name} {had[:80]!r}, which this server lacks"
            warnings.append((f"{cause}, so the picture will differ.", "model"))
    warnings += [(text, "model") for text in record.replaced_exports([model.info, *list_add_ons()])]
    if able.refiner and not record.refiner and record.model == model.name:
        settings["refiner_start"] = 1.0
    warnings += _add_adapters(settings, files, able) + _add_add_ons(settings, files)
    pictures = {n: [v] if isinstance(v, str) else v for n, v in files.items() if n in IMAGE_FIELDS}
    return {
        "model": model.name,
        "settings": settings,
        "pictures": pictures,
        "warnings": [{"message": message, "param": name} for message, name in warnings],
    }


def _add_adapters(
    settings: dict[str, Any], files: dict[str, Any], able: Capabilities
) -> list[tuple[str, str | None]]:
    """LoRAs become tags. Embeddings are words of the prompt already."""
    loras = [(_stem(name, able.loras), scale) for name, scale in files.get("lora", ())]
    settings["prompt"] += "".join(f" <lora:{name}:{scale}>" for name, scale in loras)
    words = [_stem(name, able.embeddings) for name in files.get("embedding", ())]
    lacking = [("LoRA", name) for name, _ in loras if name not in able.loras]
    lacking += [("embedding", name) for name in words if name not in able.embeddings]
    return [(_lacks(title, name), "prompt") for title, name in lacking]


def _add_add_ons(settings: dict[str, Any], files: dict[str, Any]) -> list[tuple[str, str | None]]:
    """Those that the server lacks are left out, with the settings and pictures of their kind."""
    warnings: list[tuple[str, str | None]] = []
    every = list_add_ons()
    for field in [name for name in KINDS if name in files]:
        known, value = [each.name for each in every if each.kind == KINDS[field]], files[field]
        if field not in _DEPENDENTS:
            found = upscaler_name(value, [*RESIZERS, *known])
            settings[field], lacking = found or RESIZERS[0], [] if found else [value]
        elif lacking := [name for name, _ in value if name not in known]:
            for each in (settings, files):
                for name in [name for name in each if name.startswith(_DEPENDENTS[field])]:
                    del each[name]
        else:
            settings[field] = value
        warnings += [(_lacks(str(FILE_FIELDS[field].file), name), field) for name in lacking]
    return warnings


def _stem(file: str, known: tuple[str, ...]) -> str:
    return file if file in known else file_name(file)


def _lacks(title: str, name: str) -> str:
    return f"It was made with the {title} {name[:80]!r}, which this server lacks."
