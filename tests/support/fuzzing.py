"""Damaging bytes at random."""

EDGES = [b"\0", b"\xff", b"\x7f", b"\x80", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 9 + b"\1"]


def mutated(content, rng):
    """The bytes with one to three of: a flipped bit, an extreme number, a cut or a repeat."""
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(len(data) or 1), rng.randint(1, 12)
        match rng.randrange(6):
            case 0 if data:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at : at + 1] = rng.randbytes(1)
            case 2:
                data[at : at + len(edge)] = (edge := rng.choice(EDGES))
            case 3:
                del data[at : at + size]
            case 4:
                start = rng.randrange(len(data) or 1)
                data[at:at] = data[start : start + size]
            case _:
                data[at:at] = rng.randbytes(rng.randint(1, 2))
    return bytes(data)
