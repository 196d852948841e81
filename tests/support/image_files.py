"""Image files with what phones, editors and renderers put in them."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from ortdiffusion.imaging.colour import CICP, profile_of

# A colour in Display P3, and the same one in sRGB, as Chromium converts it.
P3_GREEN, SRGB_GREEN = (110, 170, 70), (89, 172, 51)
P3_CODES = {"color_primaries": 12, "transfer_characteristics": 13}
PLACE = "48,51.5N"
XMP = f"<x:xmpmeta><exif:GPSLatitude>{PLACE}</exif:GPSLatitude></x:xmpmeta>"


def _profile(mode, **info):
    image = Image.new(mode, (1, 1))
    image.info = info
    return profile_of(image)


P3, LINEAR_GREY = _profile("RGB", **{CICP: P3_CODES}), _profile("L", gamma=1.0)


def saved(image, image_format="png", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def chunks(texts=(), **bodies):
    info = PngImagePlugin.PngInfo()
    for kind, body in bodies.items():
        info.add(kind.encode(), body)
    for name, text in dict(texts).items():
        info.add_text(name, text)
    return info


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def with_last_chunk(png, kind, body):
    """After the pixels, where ImageMagick puts its texts."""
    return png[:-12] + chunk(kind, body) + png[-12:]


def wide_png(values):
    """A 16-bit PNG of [height, width, channels], which Pillow can write only in grey."""
    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b""))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def turned_by(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def with_a_place(image, image_format, record):
    """A file that has this web UI record, and `PLACE` wherever its format has room for it."""
    exif, tags = Image.Exif(), ExifTags.Base
    exif.update({tags.ImageDescription: PLACE, tags.Software: PLACE, tags.Model: PLACE})
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: PLACE}
    comment = f'{{"lat": "{PLACE}"}}' if image_format == "png" else record
    exif[ExifTags.IFD.Exif] = {tags.UserComment: b"UNICODE\0" + comment.encode("utf-16-be")}
    names = ("exif:GPSLatitude", "Raw profile type iptc", "Location", "Comment", "Description")
    texts = dict.fromkeys(names, PLACE) | {"XML:com.adobe.xmp": XMP, "parameters": record}
    options = {"pnginfo": chunks(texts), "xmp": XMP.encode(), "comment": PLACE}
    return saved(image, image_format, exif=exif.tobytes(), **options)


def has_the_place(data):
    return any(PLACE.encode(encoding) in data for encoding in ("ascii", "utf-16-be"))


def animation(image_format, size=(12, 8), **options):
    """Red for 50 ms, green for 200 and blue for 120."""
    first, *others = (Image.new("RGB", size, colour) for colour in ("red", "lime", "blue"))
    options |= {"save_all": True, "append_images": others, "duration": [50, 200, 120]}
    return saved(first, image_format, **options)


def frames_in(data):
    """Each frame's strongest channel and its duration, and the file's `loop`."""
    image, frames = Image.open(io.BytesIO(data)), []
    for number in range(image.n_frames):
        image.seek(number)
        strongest = np.asarray(image.convert("RGB")).mean((0, 1)).argmax()
        frames.append(("RGB"[strongest], image.info["duration"]))
    return frames, image.info["loop"]


ANIMATION = [("R", 50), ("G", 200), ("B", 120)]
