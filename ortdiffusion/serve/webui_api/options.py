"""The web UI's options. Each client has its own, so that none changes another's model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pydantic

from ortdiffusion import Request
from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.files import file_name
from ortdiffusion.serve.jobs.fields import validated
from ortdiffusion.serve.jobs.models import Models
from ortdiffusion.serve.webui_api.payloads import Neutral, check_neutral, is_empty

_MOST_CLIENTS = 10_000
_FORMATS = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "webp": "webp"}
_NEUTRAL: Neutral = {
    "sd_vae": ("Automatic", "None", "auto"),
    "sd_unet": ("Automatic", "None"),
    "sd_hypernetwork": ("None",),
    "sd_lora": ("None",),
    "emphasis": ("Original",),
    "upscaler_for_img2img": ("None", "Lanczos"),
    **dict.fromkeys(("eta_ancestral", "s_noise", "initial_noise_multiplier"), (1,)),
    "inpainting_mask_weight": (1,),
    **dict.fromkeys(("eta_noise_seed_delta", "eta_ddim"), (0,)),
}
# These concern files, the display or memory, and never the picture.
_NO_EFFECT = re.compile(
    r"(outdir|save|samples|grid|show|live_previews?|return|do_not_show|directories|ui|add_model)_.*"
    r"|.*_(cache|limit|quality)|sd_checkpoint_hash|enable_pnginfo|multiple_tqdm"
    r"|control_net_(no_detectmap|unit_count|allow_script_control)"
)


@dataclass(frozen=True)
class Options:
    """Under the web UI's names."""

    sd_model_checkpoint: str
    CLIP_stop_at_last_layers: int = 1
    randn_source: str = "CPU"  # so that a seed gives what it gives on the command line
    samples_format: str = "png"

    @property
    def image_format(self) -> str:
        return _FORMATS[self.samples_format]

    def described(self) -> dict[str, Any]:
        return {name: values[0] for name, values in _NEUTRAL.items()} | vars(self)

    def changed(self, changes: Mapping[str, Any], models: Models) -> "Options":
        """An unknown option is refused, since hundreds of the web UI's change the picture."""
        check_neutral(changes, _NEUTRAL)
        given = {name: value for name, value in changes.items() if not is_empty(value)}
        for name in given:
            if name not in {*vars(self), *_NEUTRAL} and not _NO_EFFECT.fullmatch(name[:200]):
                raise InputError(
                    f"The option {name[:80]!r} may change the picture, and this server can't "
                    "honour it. Leave it out."
                )
        own = vars(self) | {name: given[name] for name in given.keys() & vars(self).keys()}
        options: Options = validated("", _OPTIONS, own)
        check_choice("samples_format", options.samples_format, _FORMATS)
        Request("", clip_skip=options.CLIP_stop_at_last_layers, rng=options.randn_source)  # checks
        name = options.sd_model_checkpoint
        model = models.named(name if name in models else plain_name(name))
        return replace(options, sd_model_checkpoint=model.name)


_OPTIONS = pydantic.TypeAdapter(Options)


class ClientOptions:
    def __init__(self, default_model: str) -> None:
        self._default = Options(default_model)
        self._by_client: dict[object, Options] = {}  # the most recently set last

    def __getitem__(self, client: object) -> Options:
        return self._by_client.get(client, self._default)

    def __setitem__(self, client: object, options: Options) -> None:
        self._by_client.pop(client, None)
        self._by_client[client] = options
        if len(self._by_client) > _MOST_CLIENTS:
            del self._by_client[next(iter(self._by_client))]


def plain_name(title: str) -> str:
    """Return an export's name for the web UI's `folder/name.safetensors [hash]`."""
    return file_name(re.sub(r" ?\[\w+\]$", "", title[:300].strip()))
