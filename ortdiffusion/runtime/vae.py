"""The VAE, between latents and pixels from -1 to 1: whole, in tiles, or as a quick preview."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from ortdiffusion.arrays import Array, Tensors, to_image
from ortdiffusion.errors import OutOfMemoryError, size_text
from ortdiffusion.manifest import VAE_DECODER, VAE_ENCODER
from ortdiffusion.onnxgraph.segments import MEAN, VARIANCE, Norm, Segment, cut_at_norms
from ortdiffusion.runtime.engine.binding import to_host
from ortdiffusion.runtime.engine.machine import MEMORY_VARIABLE
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.memory import WORKING_BYTES_PER_PIXEL, working_memory
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.tiles import Tile, in_tiles, with_margins

log = logging.getLogger(__name__)

# In latents of up to 8 pixels.
TILE, _SMALLEST_TILE = 104, 24
_USUAL_DOWNSCALE = 8
# In pixels. A GPU reports when its memory runs out, so it tries usual sizes whole. Beyond the
# largest, a map of 256 channels overflows its kernels' 32-bit indices.
_USUAL_AREA, _LARGEST_GPU_AREA = 1088 * 1088, (2**31 - 1) // 256
# Of the free memory: for all of a run, whose need is only estimated, and for one tile.
_USABLE_SHARE, _TILE_SHARE = 0.85, 0.15
_SCORE_BYTES = 8  # for each pair of latents: attention's score, and its softmax
_LOG_VARIANCES = (-30, 20)  # as diffusers bounds them
# The preview's palette, in pixels. A decoder gives smaller patches much less of their colour.
_PATCH, _LARGEST_SAMPLE = 48, 384
_LEAST_PATCHES = 16
_LARGEST_GAIN = 1.5


@dataclass(frozen=True)
class Encoded:
    mean: Array
    deviation: Array | None = None  # TAESD has none

    def sample(self, noise: Callable[[], Array]) -> Array:
        return self.mean if self.deviation is None else self.mean + self.deviation * noise()


def decode(model: Model, latents: Array) -> Array:
    scale, shift = _scale_and_shift(model, VAE_DECODER)
    downscale = model.recipe.latents.downscale
    return _run(model, VAE_DECODER, "latent_sample", latents / scale + shift, 1, downscale)


def encode(model: Model, pixels: Array) -> Encoded:
    model.check_has_part(VAE_ENCODER, "start from an image")
    if model.recipe.latents.has_alpha and pixels.shape[1] == 3:  # they are opaque
        pixels = np.concatenate([pixels, np.ones_like(pixels[:, :1])], 1)
    scale, shift = _scale_and_shift(model, VAE_ENCODER)
    parameters = _run(model, VAE_ENCODER, "sample", pixels, model.recipe.latents.downscale, 1)
    if parameters.shape[1] == model.recipe.latents.channels:  # a mean, or optimum's own sample
        return Encoded((parameters - shift) * scale)
    mean, log_variance = np.split(parameters, 2, axis=1)
    deviation = np.exp(log_variance.clip(*_LOG_VARIANCES) / 2) * scale
    is_tiny = model.manifest.parts[VAE_ENCODER].scaled_latents
    return Encoded((mean - shift) * scale, None if is_tiny else deviation)


def quick_preview(model: Model, latents: Array) -> Image.Image:
    if "palette" not in model.tables:
        model.tables["palette"] = _fit_palette(model)
    colours = (_with_constant(latents) @ model.tables["palette"]).transpose(0, 3, 1, 2)
    downscale = model.recipe.latents.downscale
    height, width = (side * downscale for side in latents.shape[2:])
    return to_image(colours).resize((width, height), Image.Resampling.BILINEAR)


def _scale_and_shift(model: Model, part: str) -> Array:
    space, is_scaled = model.recipe.latents, model.manifest.parts[part].scaled_latents
    pair = [[1.0], [0.0]] if is_scaled else [space.scale, space.shift]
    return np.array(pair, np.float32)[..., None, None]


def _run(model: Model, part: str, name: str, values: Array, scale_in: int, scale_out: int) -> Array:
    """Return the output for the input `name`, in tiles if the free memory calls for them.

    A latent is `scale_in` of the input's values wide, and `scale_out` of the output's.
    """

    def whole(piece: Array) -> Array:
        outputs: Tensors = model.run(part, {name: piece})
        (output,) = outputs.values()
        return output

    def tiled(tile: int) -> Array:
        segments = cut_at_norms(model.graph(part).path)
        if len(segments) == 1:  # as for TAESD and Qwen-Image, which have no group norm
            joined = in_tiles(whole, values, tile, scale_in, scale_out)
            model.pool.shrink_arenas()  # small tiles don't, but the denoiser's maps were large
            return joined
        tile_bytes = (tile * model.recipe.latents.downscale) ** 2 * WORKING_BYTES_PER_PIXEL
        attention_tile = 4 * tile
        if _holds_scores(model, part):
            attention_tile = max(round((tile_bytes / _SCORE_BYTES) ** 0.25) // unit, tile)
        free = working_memory(model, part, PROVIDERS["cpu"]) or 0
        memory = max(int(free * _USABLE_SHARE) - tile_bytes, tile_bytes)
        tiles = SharedNorms(model, part, segments, (height, width), tile, attention_tile, memory)
        try:
            return np.concatenate([tiles.run(image[None]) for image in values])
        finally:
            model.pool.unload(lambda graph: isinstance(graph.excerpt, Segment))

    if model.manifest.static:
        return whole(values)
    height, width = (side // scale_in for side in values.shape[2:])
    unit = max(model.recipe.latents.downscale // _USUAL_DOWNSCALE, 1)
    tile = _first_tile(model, part, height, width, unit)
    while True:
        try:
            return tiled(tile) if tile else whole(values)
        except OutOfMemoryError:
            tile = min(tile or max(height, width), TILE // unit) * 2 // 3
            if tile * unit < _SMALLEST_TILE:
                raise
        log.warning("The %s ran out of memory: trying again in smaller tiles.", part)
        model.pool.unload()


def _first_tile(model: Model, part: str, height: int, width: int, unit: int) -> int | None:
    """Return a tile's side in latents, or None if there is memory to run the image whole."""
    pool, provider, downscale = model.pool, model.pool.provider, model.recipe.latents.downscale
    if max(height, width) * unit <= _SMALLEST_TILE:
        return None
    area = height * width * downscale**2
    if pool.low_memory:
        pool.unload(lambda graph: graph.name != part)
    free = working_memory(model, part, provider)
    if provider.is_gpu and not os.environ.get(MEMORY_VARIABLE):
        if area <= _USUAL_AREA:
            return None
        if not provider.is_nvidia:  # so its memory can't be measured
            free = None
    if free is None:
        return TILE // unit
    needed = area * WORKING_BYTES_PER_PIXEL
    if _holds_scores(model, part):
        needed += _SCORE_BYTES * (height * width * unit**2) ** 2
    if needed <= free * _USABLE_SHARE and not (provider.is_gpu and area > _LARGEST_GPU_AREA):
        return None
    side = math.isqrt(int(free * _TILE_SHARE) // WORKING_BYTES_PER_PIXEL) // _USUAL_DOWNSCALE
    log.info("The %s runs in tiles, since the image would take %s.", part, size_text(needed))
    return min(max(side, _SMALLEST_TILE), TILE) // unit


def _holds_scores(model: Model, part: str) -> bool:
    """Return whether attention may keep all of its scores in memory at once."""
    is_fused = model.manifest.parts[part].target != "portable"
    return not (is_fused and model.pool.provider.name in ("cpu", "cuda"))


class _WaitingSegment(NamedTuple):
    segment: Segment
    statistics: Tensors  # for its norm
    resolution: int  # of its input: the values along a latent's side


@dataclass
class SharedNorms:
    """A run of a part in tiles whose group norms share the whole image's statistics.

    The graph runs from one norm to the next on every tile, which gives the next norm's. Feature
    maps are kept whole if they fit in memory, and else computed again from the last that did.
    """

    model: Model
    part: str
    segments: list[Segment]
    sides: tuple[int, int]  # the image's height and width, in latents
    tile: int  # in latents
    attention_tile: int  # larger, since attention's maps are small and it reads the whole of each
    memory: int  # the bytes that whole maps may take

    def run(self, values: Array) -> Array:
        """Return the part's output for one image."""
        maps = dict.fromkeys(self.segments[0].reads, values)
        waiting: list[_WaitingSegment] = []  # the segments from `maps` on
        statistics: Tensors = {}
        resolution = values.shape[2] // self.sides[0]
        for segment, following in zip(self.segments, [*self.segments[1:], None], strict=True):
            waiting.append(_WaitingSegment(segment, statistics, resolution))
            norm, moments = following and following.norm, _Moments()
            whole: Tensors = {}
            for number, (place, pieces) in enumerate(self._tiles(maps, waiting)):
                if whole or (number == 0 and (not norm or self._fits(maps, pieces, place))):
                    self._paste(pieces, place, whole)
                if norm:
                    moments.add(pieces[norm.source])
                    resolution = pieces[norm.source].shape[2] // len(place.rows)
            statistics = moments.inputs_for(norm) if norm else {}
            if whole:
                maps, waiting = {name: (maps | whole)[name] for name in segment.lasting}, []
        (output,) = maps.values()
        return output

    def _fits(self, maps: Tensors, pieces: Tensors, place: Tile) -> bool:
        """Return whether there is room for the whole maps that these pieces are of."""
        copies = math.prod(self.sides) / math.prod(map(len, place))
        held = sum(values.nbytes for values in maps.values())
        return held + copies * sum(piece.nbytes for piece in pieces.values()) <= self.memory

    def _tiles(
        self, maps: Tensors, waiting: list[_WaitingSegment]
    ) -> Iterator[tuple[Tile, Tensors]]:
        """Yield each tile's place without its margin, and the new maps that last, cut to that."""
        only_attends = len(waiting) == 1 and waiting[0].segment.has_attention
        tile = self.attention_tile if only_attends else self.tile
        # In latents. A segment has one 3 x 3 convolution, and perhaps one that resamples.
        reaches = [1 / call.resolution for call in waiting]
        margin = min(math.ceil(sum(reaches) + min(4 * max(reaches), 2)), tile // 4)
        height, width = self.sides
        for place, kept in with_margins(height, width, tile, margin):
            pieces = {name: _cut(whole, place, height) for name, whole in maps.items()}
            for segment, statistics, _ in waiting:
                pieces |= self._run_segment(segment, pieces, statistics)
                pieces = {name: pieces[name] for name in segment.lasting}
            new, inside = pieces.keys() - maps.keys(), kept.within(place)
            yield kept, {name: _cut(pieces[name], inside, len(place.rows)) for name in new}

    def _run_segment(self, segment: Segment, maps: Tensors, statistics: Tensors) -> Tensors:
        """Return a segment's outputs. Here all maps have their channels first."""
        axis, is_last = segment.channel_axis, segment is self.segments[-1]
        inputs = {
            name: np.ascontiguousarray(np.moveaxis(maps[name], 1, axis if segment.norm else 1))
            for name in segment.reads
        }
        excerpt = segment.for_maps(inputs)
        outputs = self.model.run(self.part, inputs | statistics, keep=not is_last, excerpt=excerpt)
        return {n: np.moveaxis(to_host(v), 1 if is_last else axis, 1) for n, v in outputs.items()}

    def _paste(self, pieces: Tensors, place: Tile, whole: Tensors) -> None:
        for name, piece in pieces.items():
            if name not in whole:
                resolution = piece.shape[2] // len(place.rows)
                shape = (*piece.shape[:2], *(side * resolution for side in self.sides))
                whole[name] = np.empty_like(piece, shape=shape)
            _cut(whole[name], place, self.sides[0])[...] = piece


class _Moments:
    """Each channel's mean and variance, over pieces of a map."""

    def __init__(self) -> None:
        self._count, self._sums = 0, np.zeros((2, 1))  # of the values, and of their squares

    def add(self, piece: Array) -> None:
        self._count += piece[0, 0].size
        sums = np.zeros((2, piece.shape[1]))
        for row in np.moveaxis(piece[0], 1, 0):  # small enough to stay in the cache
            wide = row.astype(np.float64)
            sums += wide.sum(1), np.einsum("cw,cw->c", wide, wide)
        self._sums = self._sums + sums

    def inputs_for(self, norm: Norm) -> Tensors:
        by_group = self._sums.reshape(2, norm.groups, -1)
        mean, square = by_group.mean(2) / self._count
        statistics = {MEAN: mean, VARIANCE: np.maximum(square - mean**2, 0)}
        copies = by_group.shape[2] if norm.is_fused else 1
        return {n: values.repeat(copies).astype(np.float32) for n, values in statistics.items()}


def _cut(values: Array, tile: Tile, height: int) -> Array:
    """Return a view of a map that is `height` latents high. The tile is in latents too."""
    rows, columns = tile.slices(values.shape[2] // height)
    return values[..., rows, columns]


def _fit_palette(model: Model) -> Array:
    """Fit the mix to one small run of the model's own decoder, so that it suits any VAE."""
    latents, downscale = _flat_patches(model), model.recipe.latents.downscale
    height, width = latents.shape[2:]
    pixels = decode(model, latents).reshape(-1, height, downscale, width, downscale)
    colours = pixels.mean((2, 4)).reshape(-1, height * width).T
    rows = _with_constant(latents).reshape(len(colours), -1)
    palette: Array = np.linalg.lstsq(rows, colours, rcond=None)[0]
    # What a linear mix can't explain, least squares turns towards grey. This undoes that.
    wanted, fitted = _chroma(colours), _chroma(rows @ palette)
    gain = np.square(wanted).sum() / max(np.square(fitted).sum(), 1e-12)
    palette[:, :3] += _chroma(palette) * (min(gain, _LARGEST_GAIN) - 1)
    return palette


def _flat_patches(model: Model) -> Array:
    """Return latents in random patches. There are more patches than channels."""
    space, static = model.recipe.latents, model.manifest.static
    across = math.ceil(math.sqrt(max(2 * space.channels, _LEAST_PATCHES)))
    sides = (static.height, static.width) if static else [min(across * _PATCH, _LARGEST_SAMPLE)] * 2
    height, width = (side // space.downscale for side in sides)
    largest_patch = math.isqrt(height * width // (space.channels + 1))
    patch = max(min(_PATCH // space.downscale, largest_patch), 1)
    shape = (1, space.channels, height, width)
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return values.repeat(patch, 2).repeat(patch, 3)[..., :height, :width]


def _chroma(colours: Array) -> Array:
    chroma: Array = colours[:, :3] - colours[:, :3].mean(1, keepdims=True)
    return chroma


def _with_constant(latents: Array) -> Array:
    """Return the latents channels last, with one more channel that is 1."""
    return np.concatenate([latents, np.ones_like(latents[:, :1])], 1).transpose(0, 2, 3, 1)
