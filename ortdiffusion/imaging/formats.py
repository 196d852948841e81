"""Opening an image file, with what Pillow leaves out: HEIC, long PNG text and CICP colour codes.

Nothing here changes Pillow's limits or registers a plugin, since those belong to the whole process.
"""

import io
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from PIL import Image, PngImagePlugin

from ortdiffusion.errors import InputError, install_command
from ortdiffusion.imaging.colour import CICP

MAX_PNG_TEXT_BYTES = 64 * 10**6  # in all, unpacked. Pillow's own total is a little higher.
_PNG = b"\x89PNG\r\n\x1a\n"
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_HEAD_BYTES = 4096
_PIECE_BYTES = 2**22
_MOST_CHUNKS = 500_000

# The texts that record how an image was generated.
_RECORDS = (
    "ortdiffusion",
    *("parameters", "postprocessing", "extras", "fooocus_scheme"),  # the web UI and its kin
    *("prompt", "workflow"),  # ComfyUI
    *("invokeai_metadata", "invokeai_graph", "invokeai_workflow", "sd-metadata", "Dream"),
)
_NOVEL_AI = ("Software", "Source", "Title", "Description", "Comment")
_EASY_DIFFUSION = (
    *("negative_prompt", "seed", "width", "height", "num_inference_steps", "guidance_scale"),
    *("sampler_name", "prompt_strength", "clip_skip", "lora_alpha", "use_lora_model"),
    *("use_stable_diffusion_model", "use_vae_model"),
)
# Records under names that others use too: the text that tells the program, its sign, and the names.
_SIGNED = (
    ("Software", "NovelAI", _NOVEL_AI),
    ("Description", "Job ID:", ("Description",)),  # Midjourney
    ("use_stable_diffusion_model", "", _EASY_DIFFUSION),
)


class UnreadableError(InputError):
    """A sound file can't be read. The message has the cause and the remedy, but not its name."""


def open_header(file: IO[bytes], formats: Sequence[str]) -> Image.Image:
    """Return the image in a file of one of these formats, or HEIC, without decoding its pixels."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if head.startswith(_PNG):
        return _open_png(file)
    brands = head[8 : int.from_bytes(head[:4])] if head[4:8] == b"ftyp" else b""
    if any(brand in brands for brand in _HEIC_BRANDS):
        return _open_heic(file)
    image = Image.open(file, formats=tuple(formats))
    codes = head.partition(b"colrnclx")[2][:4]
    if image.format == "AVIF" and codes and not image.info.get("icc_profile"):
        image.info[CICP] = _cicp(*struct.unpack(">HH", codes))
    return image


def record_texts(info: Mapping[Any, Any]) -> dict[str, str]:
    """Return the generation records among an image's texts, which have their names in a PNG.

    Only these may be passed on. Any other may hold a place, a time or a name, as XMP does.
    """
    texts = {name: text for name, text in info.items() if isinstance(text, str) and text}
    known = set(_RECORDS).union(
        *(names for name, sign, names in _SIGNED if name in texts and sign in texts[name])
    )
    return {name: text for name, text in texts.items() if name in known}


def _open_heic(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnreadableError(
            f"it is a HEIC file, which needs a plugin. Run {install_command('heic')}, or convert "
            "it to JPEG"
        ) from None
    return HeifImageFile(file)  # type: ignore[no-untyped-call]


def _open_png(file: IO[bytes]) -> Image.Image:
    """Open a PNG without the chunks that unpack to over 1 MB, which Pillow refuses."""
    info: dict[Any, Any] = {}
    cuts, room = [0], MAX_PNG_TEXT_BYTES
    for kind, start, body in _chunks(file, (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"cICP")):
        if kind == b"cICP":
            info[CICP] = _cicp(*body[:2]) | {"is_png": True}
            continue
        name, content = _unpacked(kind, body, room + 1)
        if (room := room - len(content)) < 0:
            raise UnreadableError(
                f"it holds over {MAX_PNG_TEXT_BYTES // 10**6} MB of text beside its pixels. Save "
                "it without metadata"
            )
        if len(content) >= PngImagePlugin.MAX_TEXT_CHUNK and kind != b"tEXt":
            cuts += [start, start + len(body) + 12]
            if kind == b"iCCP":
                info["icc_profile"] = bytes(content)
            else:
                info[name] = content.decode("utf-8" if kind == b"iTXt" else "latin-1", "replace")
    file.seek(0)
    if len(cuts) > 1:
        data = file.read()
        spans = zip(cuts[::2], [*cuts[1::2], len(data)], strict=True)
        file = io.BytesIO(b"".join(data[start:end] for start, end in spans))
    image = Image.open(file, formats=("PNG",))
    image.info.update(info)
    return image


def _chunks(file: IO[bytes], kinds: Sequence[bytes]) -> Iterator[tuple[bytes, int, bytes]]:
    """Yield the kind, the offset and the body of each PNG chunk of these kinds."""
    start, size = len(_PNG), file.seek(0, io.SEEK_END)
    for _ in range(_MOST_CHUNKS):
        file.seek(start)
        length, kind = struct.unpack(">I4s", file.read(8).ljust(8, b"\0"))
        if kind == b"IEND" or start + length + 12 > size:
            return
        if kind in kinds:
            yield kind, start, file.read(length)
        start += length + 12


def _unpacked(kind: bytes, body: bytes, most: int) -> tuple[str, bytes | bytearray]:
    """Return the name of a text or a profile, and its content. Unpacking stops at `most` bytes."""
    name, _, content = body.partition(b"\0")
    is_packed = kind != b"tEXt"
    if kind == b"iTXt":  # a flag, the method, a language and a translated name come first
        is_packed, content = content[:1] != b"\0", content[2:].split(b"\0", 2)[-1]
    elif is_packed:
        content = content[1:]
    return name.decode("latin-1"), _inflated(content, most) if is_packed else content


def _inflated(packed: bytes, most: int) -> bytearray:
    """Unpack a chunk's content in pieces, since zlib would hold the whole twice."""
    stream, content = zlib.decompressobj(), bytearray()
    try:
        while len(content) < most and (piece := stream.decompress(packed, _PIECE_BYTES)):
            content += piece
            packed = stream.unconsumed_tail
    except zlib.error:  # Pillow passes over such a chunk too
        content.clear()
    return content


def _cicp(primaries: int = 0, transfer: int = 0) -> dict[str, int]:
    return {"color_primaries": primaries, "transfer_characteristics": transfer}
