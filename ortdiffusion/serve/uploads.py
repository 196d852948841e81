"""The picture and the mask of an edit."""

import io

from PIL import Image, ImageOps

from ortdiffusion.errors import InputError

MAX_UPLOAD_PIXELS = 25 * 10**6


def open_upload(name: str, data: bytes) -> Image.Image:
    """Only its header is read."""
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
    except Image.DecompressionBombError:
        image = None
    except Exception:  # Pillow raises many kinds for a damaged file
        raise InputError(f"Can't read the {name}. Send a PNG, JPEG or WebP file.") from None
    if image is None or image.width * image.height > MAX_UPLOAD_PIXELS:
        raise InputError(f"The {name} has over {MAX_UPLOAD_PIXELS // 10**6} megapixels. Shrink it.")
    return image


def mask_for(picture: Image.Image, mask: Image.Image | None) -> Image.Image | None:
    """As OpenAI has it: what is transparent is repainted, in the mask or else in the picture."""
    source = mask or picture
    if not source.has_transparency_data:
        return mask
    try:
        holes = ImageOps.invert(ImageOps.exif_transpose(source).convert("RGBA").getchannel("A"))
    except Exception:
        raise InputError("An image is cut short or damaged. Send it again.") from None
    return holes if holes.getbbox() else mask
