"""Filling CLIP's fixed rows with a prompt of any length, as the web UI does."""

from typing import NamedTuple

_COMMA_REACH = 20


class Token(NamedTuple):
    id: int
    weight: float = 1.0
    room: int = 1  # it takes with the rest of its word, which an embedding keeps in one chunk


def in_chunks(passages: list[list[Token]], size: int, comma: int) -> list[list[Token]]:
    """Each passage starts a chunk. A full one ends at a recent comma, to keep a phrase whole."""
    chunks: list[list[Token]] = []
    for passage in passages:
        chunks.append([])
        for token in passage:
            if len(full := chunks[-1]) == size:
                recent = range(max(size - _COMMA_REACH, 0), size) if token.id != comma else ()
                end = max((at + 1 for at in recent if full[at].id == comma), default=size)
                chunks[-1:] = [full[:end], full[end:]]
            if len(chunks[-1]) + token.room > size >= token.room:
                chunks.append([])
            chunks[-1].append(token)
    return chunks[:-1] if len(chunks) > 1 and not chunks[-1] else chunks
