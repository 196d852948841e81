"""What the pictures of an edit mean in OpenAI's API."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

import numpy as np
from PIL import Image, ImageOps

from ortdiffusion import Request
from ortdiffusion.errors import InputError
from ortdiffusion.imaging.masks import marked_part
from ortdiffusion.options import option_name
from ortdiffusion.serve.jobs.uploads import ADD_ON_PICTURES, Uploads, open_uploads, split_uploads

_EDIT_FIELDS = ("image", "mask", "reference", *ADD_ON_PICTURES)
_NEED_A_START = ("strength", "outpaint")


def take_uploads(
    fields: Iterable[tuple[str, Any]], most_references: int, is_edit: bool = True
) -> tuple[Uploads, list[tuple[str, Any]]]:
    """Return a call's pictures, and its other fields.

    For a model that takes references, every image is one, except that a mask, a strength or
    outpainting makes the first the picture to start from.
    """
    if not is_edit:
        sent, others = split_uploads(fields, ADD_ON_PICTURES, "A generation")
        return open_uploads(sent, most_references), others
    sent, others = split_uploads(fields, _EDIT_FIELDS, "An edit")
    needs_start = any(option_name(n[:80]) in _NEED_A_START and v is not None for n, v in others)
    starts = int(bool(sent["mask"] or needs_start or not most_references))
    images, references = sent["image"][:starts], sent["image"][starts:] + sent["reference"]
    uploads = open_uploads(sent | {"image": images, "reference": references}, most_references)
    if not (images if starts else references):
        raise InputError(
            "An edit needs an image, and this server keeps none from earlier requests. Upload "
            'it as multipart/form-data, or send "images": [{"image_url": "data:..."}].'
        )
    return uploads, others


def with_our_mask(has_alpha: bool, request: Request) -> Request:
    """For a model that draws transparency, that is a part of the picture, and marks nothing."""
    picture, mask = cast("list[Image.Image | None]", [request.image, request.mask])
    if picture and (mask or not has_alpha):
        return replace(request, mask=mask_for(picture, mask))
    return request


def mask_for(picture: Image.Image, mask: Image.Image | None) -> Image.Image | None:
    """Return our mask for OpenAI's: what is transparent in the mask, or else in the picture."""
    if mask:
        return marked_part(mask, keeps_opaque=True)
    if picture.mode != "RGBA":
        return None
    alpha = picture.getchannel("A")
    has_hole = (np.asarray(alpha)[2:-2, 2:-2] < 128).any()  # a soft edge marks nothing
    return ImageOps.invert(alpha) if has_hole else None
