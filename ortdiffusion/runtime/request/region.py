"""The part of a picture that --mask-padding redraws. Each pixel falls where diffusers puts it."""

from typing import NamedTuple

from PIL import Image

from ortdiffusion.runtime.arrays import Size

_LANCZOS = Image.Resampling.LANCZOS


class Region(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return Size(self.right - self.left, self.bottom - self.top)

    def padded(self, padding: int, picture: Size) -> "Region":
        left, top = max(self.left - padding, 0), max(self.top - padding, 0)
        right, bottom = self.right + padding, self.bottom + padding
        return Region(left, top, min(right, picture.width), min(bottom, picture.height))

    def shaped_like(self, shape: Size, picture: Size) -> "Region":
        """Return it grown to these proportions, as far as the picture reaches."""
        (width, height), ratio = self.size, shape.width / shape.height
        if width / height > ratio:
            top, bottom = _grown(self.top, self.bottom, width / ratio, picture.height)
            return self._replace(top=top, bottom=bottom)
        left, right = _grown(self.left, self.right, height * ratio, picture.width)
        return self._replace(left=left, right=right)

    def cut_from(self, picture: Image.Image, size: Size) -> Image.Image:
        """Return this part at `size`. Where their proportions differ, its edges fill the rest."""
        part = picture.crop(self)
        width, height = _in_proportion(self.size, size, covers=False)
        part = part.resize((width, height), _LANCZOS)
        left, top = size.width // 2 - width // 2, size.height // 2 - height // 2
        whole = Image.new(picture.mode, size)
        whole.paste(part, (left, top))
        for edge in (0, 1):
            if top:
                line = (0, edge * height, width, edge * height)
                whole.paste(part.resize((width, top), box=line), (0, edge * (top + height)))
            if left:
                line = (edge * width, 0, edge * width, height)
                whole.paste(part.resize((left, height), box=line), (edge * (left + width), 0))
        return whole

    def pasted_into(self, picture: Image.Image, drawn: Image.Image) -> Image.Image:
        """Return the picture with `drawn` in this part. It undoes `cut_from`."""
        own, whole = self.size, picture.copy()
        width, height = _in_proportion(Size(*drawn.size), own, covers=True)
        left, top = width // 2 - own.width // 2, height // 2 - own.height // 2
        middle = (left, top, left + own.width, top + own.height)
        whole.paste(drawn.resize((width, height), _LANCZOS).crop(middle), self)
        return whole


def _grown(start: int, end: int, wanted: float, limit: int) -> tuple[int, int]:
    """Lengthen a span at both ends, and move it back to between 0 and `limit`."""
    extra = int(wanted - (end - start))
    length = min(end - start + extra, limit)
    start = min(max(start - extra // 2, 0), limit - length)
    return start, start + length


def _in_proportion(size: Size, frame: Size, covers: bool) -> Size:
    """Return the size scaled to just cover the frame, or else to just fit inside it."""
    is_wider = size.width * frame.height > frame.width * size.height
    if is_wider == covers:
        return Size(max(size.width * frame.height // size.height, 1), frame.height)
    return Size(frame.width, max(size.height * frame.width // size.width, 1))
