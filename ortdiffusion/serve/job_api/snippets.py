"""The command and the Python that make an image again."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from ortdiffusion import Capabilities
from ortdiffusion.messages import as_flag

_OUTPUT = "result.png"
_SINGLE = ("image", "mask")


def for_drawing(
    model: str, able: Capabilities, settings: Mapping[str, Any], files: Mapping[str, list[str]]
) -> dict[str, str]:
    options: dict[str, Any] = dict(settings)
    options |= {name: names[0] if name in _SINGLE else names for name, names in files.items()}
    prompt = options.pop("prompt")
    setup = {"refiner": able.refiner} if "refiner_start" in options else {}
    flags = [word for n, value in (setup | options).items() for word in _flag(n, value)]
    words = [*_flag("model", model), *flags, "-o", _OUTPUT]
    words = [*words, "--", prompt] if prompt.startswith("-") else [prompt, *words]
    options |= {"seed": int(options["seed"])}
    setup |= {"lora_folder": "models/loras"} if able.loras else {}
    setup |= {"embedding_folder": "models/embeddings"} if able.embeddings else {}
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
    return {"command": shlex.join(["ortdiffusion", "generate", *words]), "python": "\n".join(lines)}


def for_upscaling(upscaler: str, file: str) -> dict[str, str]:
    words = ["ortdiffusion", "upscale", file, *_flag("model", upscaler), "-o", _OUTPUT]
    call = f"upscale({file!r}, {upscaler!r}).save({_OUTPUT!r})"
    return {"command": shlex.join(words), "python": f"from ortdiffusion import upscale\n\n{call}"}


def _flag(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield as_flag(name if value else f"no_{name}")
        return
    if name == "outpaint":
        value = ",".join(map(str, value))
    for each in value if isinstance(value, list) else [value]:
        text = ":".join(map(str, each)) if isinstance(each, list) else str(each)  # NAME:SCALE
        yield from [f"{as_flag(name)}={text}"] if text[:1] == "-" else [as_flag(name), text]
