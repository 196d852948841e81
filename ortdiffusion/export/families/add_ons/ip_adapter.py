"""The IP-Adapters of Stable Diffusion 1.x and XL (Ye et al. 2023), plain and plus."""

import itertools
import re
from typing import Any

from ortdiffusion.errors import ModelError
from ortdiffusion.export.families.add_ons.add_on import AddOnSource
from ortdiffusion.export.families.add_ons.image_encoders import open_encoder
from ortdiffusion.export.networks.add_ons.ip_adapter import HEAD_WIDTH, KeysAndValues
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.source import Component
from ortdiffusion.export.sources.weights.checkpoint import Checkpoint
from ortdiffusion.export.sources.weights.kinds import DENOISER_PREFIX
from ortdiffusion.manifest import IMAGE_ENCODER, KEYS_AND_VALUES, AddOn

_MARK = re.compile(r"(^|\.)(to_k_ip|ip_adapter\w*|image_proj)\.")
_FAMILIES = {768: "sd", 1024: "sd", 2048: "sdxl"}  # by the width of their prompts
_REMEDY = "Use a plain, plus or plus-face IP-Adapter for Stable Diffusion 1.x or XL."
_FACE_FEATURES = 512
_FACES = "It reads a face's identity from InsightFace, and not a picture from CLIP"
# A tensor's name that tells each, in the order to try them.
_OTHER_KINDS = {
    r"_lora\.|perceiver_resampler\.": f"an IP-Adapter FaceID. {_FACES}",
    r"double_blocks\.|^ip_adapter\.0\.": "an IP-Adapter for a transformer, such as FLUX or SD 3",
    r"^image_proj\.proj\.3\.": "a full-face IP-Adapter, which has another projection",
    r"^image_proj\.proj\.2\.": f"an IP-Adapter FaceID. {_FACES}",
    r"^(image_proj_model|adapter_modules)\.": (
        "a checkpoint from training an IP-Adapter, whose tensors have yet to be renamed to "
        "image_proj and ip_adapter"
    ),
}


class IpAdapter(AddOnSource):
    class_names = KeysAndValues.class_names

    def __init__(self, component: Component, options: ExportOptions) -> None:
        config, component.remedy = component.config, _REMEDY
        encoder = open_encoder(
            component.source, config["features"], bool(config["resampler"]), options
        )
        own = KeysAndValues(component, encoder.feature_shape)
        own.check_weights()  # before the encoder's are downloaded
        self.networks = {IMAGE_ENCODER: encoder, KEYS_AND_VALUES: own}
        self.family = _FAMILIES.get(config["width"])
        self.stated = AddOn("ip-adapter")

    @classmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        if file.has(DENOISER_PREFIX) or not any(map(_MARK.search, file.tensors)):
            return None
        file = next((each for each in file.unwrappings() if each.has("image_proj.")), file)
        for mark, kind in _OTHER_KINDS.items():
            if any(re.search(mark, name) for name in file.tensors):
                raise _unsupported(file, kind)
        shapes = (file.shape_of(f"ip_adapter.{n}.to_k_ip") for n in itertools.count(1, 2))
        try:
            layers, widths = zip(*itertools.takewhile(bool, shapes), strict=True)
            projection = _projection(file.under("image_proj."), widths[0])
        except (ValueError, LookupError, ZeroDivisionError) as error:
            raise _unsupported(file, "an IP-Adapter with missing or unknown layers") from error
        if projection["resampler"] and projection["features"] == _FACE_FEATURES:
            raise _unsupported(file, f"InstantID's adapter. {_FACES}")
        stated = {"_class_name": cls.class_names[0], "width": widths[0], "layers": list(layers)}
        return stated | projection


def _projection(file: Checkpoint, width: int) -> dict[str, Any]:
    """Return the sizes of the layers that turn an image's features into tokens of this width."""
    if "latents" not in file.tensors:
        outputs, features = file.shape_of("proj")
        return {"features": features, "tokens": outputs // width, "resampler": None}
    _, tokens, hidden = file.tensors["latents"].shape
    resampler = {
        "hidden_dims": hidden,
        "depth": next(n for n in itertools.count() if not file.has(f"layers.{n}.")),
        "heads": file.shape_of("layers.0.0.to_q")[0] // HEAD_WIDTH,
        "ffn_ratio": file.shape_of("layers.0.1.1")[0] / hidden,
    }
    return {"features": file.shape_of("proj_in")[1], "tokens": tokens, "resampler": resampler}


def _unsupported(file: Checkpoint, kind: str) -> ModelError:
    return ModelError(f"{file.label} can't be exported: it is {kind}. {_REMEDY}")
