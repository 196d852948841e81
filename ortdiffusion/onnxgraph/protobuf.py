"""Protocol buffers' wire format: enough to look into an ONNX file, and to add nodes to one."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

Buffer: TypeAlias = bytes | mmap.mmap

_NUMBER, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_WIRE_TYPES = {_NUMBER, _SIZED, *_FIXED_SIZES}


class Message(NamedTuple):
    """A stretch of a buffer, so that weights are stepped over and never read."""

    data: Buffer
    start: int
    stop: int

    @classmethod
    def of(cls, data: Buffer) -> "Message":
        return cls(data, 0, len(data))

    def fields(self) -> Iterator["Field"]:
        at = self.start
        while at < self.stop:
            start = at
            key, body = self._number_at(at)
            if not key >> 3 or key & 7 not in _WIRE_TYPES:
                raise ValueError("it is damaged")
            if key & 7 in _FIXED_SIZES:
                at = body + _FIXED_SIZES[key & 7]
            elif key & 7 == _SIZED:
                size, body = self._number_at(body)
                at = body + size
            else:
                _, at = self._number_at(body)
            if at > self.stop:
                raise ValueError("it is cut short")
            yield Field(key >> 3, Message(self.data, body, at), start)

    def all(self, number: int) -> Iterator["Message"]:
        return (each.value for each in self.fields() if each.number == number)

    def has(self, number: int) -> bool:
        return any(each.number == number for each in self.fields())

    def first(self, *path: int) -> "Message":
        """Return the first field along this path. A missing one reads as 0, or as no text."""
        found = next(self.all(path[0]), Message.of(b""))
        return found.first(*path[1:]) if path[1:] else found

    def encoded(self) -> bytes:
        return self.data[self.start : self.stop]

    def text(self) -> str:
        return self.encoded().decode()

    def integer(self) -> int:
        return self._number_at(self.start)[0] if self.start < self.stop else 0

    def _number_at(self, at: int) -> tuple[int, int]:
        """Return the number that starts here, and where it ends."""
        value = 0
        for count, byte in enumerate(self.data[at : min(at + 10, self.stop)]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, at + count + 1
        raise ValueError("it is cut short")


class Field(NamedTuple):
    number: int
    value: Message
    start: int

    def encoded(self) -> bytes:
        return self.value.data[self.start : self.value.stop]


@contextmanager
def mapped(path: Path) -> Iterator[Message]:
    """Yield a file as a message, of which only the pages that are looked at are read."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield Message.of(data)


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _number(number << 3 | _NUMBER) + _number(value % 2**64)
    body = value.encode() if isinstance(value, str) else value
    return _number(number << 3 | _SIZED) + _number(len(body)) + body


def _number(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
