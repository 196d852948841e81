"""Gaussian noise equal to `torch.randn` with a seeded generator, on the CPU or on CUDA."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from ortdiffusion.arrays import Array

_BLOCK = 16


class Noise:
    """Successive draws of one shape, continuing one stream as a `torch.Generator` does."""

    def __init__(self, seed: int, shape: tuple[int, ...]) -> None:
        # torch seeds MT19937 from the low 32 bits, in the way that RandomState does.
        self._twister = np.random.RandomState(seed & 0xFFFFFFFF)
        self._shape = shape
        self._spare: list[float] = []

    def __call__(self) -> Array:
        size = math.prod(self._shape)
        values = self._few(size) if size < _BLOCK else self._many(size)
        return values.reshape(self._shape)

    def _words(self, count: int) -> Array:
        return self._twister.randint(0, 2**32, count, dtype=np.uint32)

    def _many(self, size: int) -> Array:
        whole = size - size % _BLOCK
        values = np.empty(size, np.float32)
        values[:whole] = _box_muller(self._words(size)[:whole])
        if whole < size:  # torch draws the last 16 afresh
            values[-_BLOCK:] = _box_muller(self._words(_BLOCK))
        return values

    def _few(self, size: int) -> Array:
        """Draw less than one block, which torch does in double precision, a pair at a time."""
        while len(self._spare) < size:
            turn, depth = (
                ((int(high) << 32 | int(low)) % 2**53) / 2**53
                for high, low in self._words(4).reshape(2, 2)
            )
            radius = math.sqrt(-2 * math.log1p(-depth))
            self._spare += [radius * math.cos(math.tau * turn), radius * math.sin(math.tau * turn)]
        values, self._spare = self._spare[:size], self._spare[size:]
        return np.array(values, np.float32)


def _box_muller(words: Array) -> Array:
    uniform = (words & 0xFFFFFF).astype(np.float32).reshape(-1, 2, _BLOCK // 2) / 2**24
    radius = np.sqrt(-2 * np.log(1 - uniform[:, 0]))
    angle = np.float32(math.tau) * uniform[:, 1]
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()


class CudaNoise:
    """The web UI's default. Element `i` of draw `n` comes from Philox's counter `(n, 0, i, 0)`."""

    def __init__(self, seed: int, shape: tuple[int, ...]) -> None:
        self._seed, self._shape, self._draws = seed, shape, itertools.count()

    def __call__(self) -> Array:
        counter = np.zeros((4, math.prod(self._shape)), np.uint64)
        counter[0], counter[2] = next(self._draws), np.arange(counter.shape[1])
        depth, turn = (philox(counter, self._seed)[:2] + 0.5) / 2**32
        values: Array = np.sqrt(-2 * np.log(depth)) * np.sin(math.tau * turn)
        return values.astype(np.float32).reshape(self._shape)


def philox(counter: Array, key: int) -> Array:
    """Philox4x32-10 (Salmon et al. 2011), on four rows of 32-bit words held in uint64."""
    low, width = np.uint64(0xFFFFFFFF), np.uint64(32)
    for number in range(10):
        halves = ((key & 0xFFFFFFFF) + number * 0x9E3779B9, (key >> 32) + number * 0xBB67AE85)
        keys = np.array(halves, np.uint64) & low
        first, second = counter[0] * np.uint64(0xD2511F53), counter[2] * np.uint64(0xCD9E8D57)
        mixed = (second >> width ^ counter[1] ^ keys[0], first >> width ^ counter[3] ^ keys[1])
        counter = np.stack([mixed[0], second & low, mixed[1], first & low])
    return counter


NOISES: dict[str, Callable[[int, tuple[int, ...]], Callable[[], Array]]] = {
    "cpu": Noise,
    "cuda": CudaNoise,
}
