"""Fitting graphs in memory: together, one at a time, or only at another precision."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from ortdiffusion.errors import OutOfMemoryError, size_text
from ortdiffusion.manifest import PRECISIONS, Manifest, Part, is_qdq
from ortdiffusion.runtime.engine.machine import MEMORY_VARIABLE, free_memory
from ortdiffusion.runtime.engine.providers import Provider
from ortdiffusion.runtime.engine.session_pool import SessionPool
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.safety import distinct_checkers

log = logging.getLogger(__name__)

# The VAE decoder's activations, the largest of any graph: about six maps of 256 channels.
WORKING_BYTES_PER_PIXEL = 6 * 256 * 4
# The CPU provider widens fp16 to fp32, and adds a sum to each quantised block.
_GROWTH_ON_CPU = {"fp16": 2.0, "int8": 1.1, "int4": 1.2}
# It converts and packs QDQ's weights while loading: Z-Image's two graphs grow 1.6 and 1.9 times.
_QDQ_GROWTH_ON_CPU = 1.9


def loaded_bytes(stored: int, precision: str, target: str, provider: Provider) -> int:
    growth = _QDQ_GROWTH_ON_CPU if is_qdq(precision, target) else _GROWTH_ON_CPU.get(precision, 1)
    return stored if provider.is_gpu else round(stored * growth)


def precision_that_fits(
    limits: Mapping[str, list[str]],
    offered: Collection[str],
    provider: Provider,
    fits: Callable[[str], bool],
) -> str | None:
    """Return the most exact precision that fits and runs. `limits` is as `Part.providers`."""
    usable = [name for name in PRECISIONS if name in offered]
    usable = [name for name in usable if provider.can_run(name, "ort", limits.get(name))]
    return next(filter(fits, usable), None)


def check_each_fits(models: list[Model]) -> None:
    """Raise if the largest part doesn't fit in memory even alone."""
    pool, provider = models[0].pool, models[0].pool.provider
    free = free_memory(provider, with_swap=True, card=pool.card)
    folder, part = max(_needed_parts(models).items(), key=lambda pair: _size([pair[1]], pool))
    if free is None or (needed := _size([part], pool)) <= free:
        return

    def size_in(precision: str) -> int:
        return loaded_bytes(part.weight_bytes[precision], precision, part.target, provider)

    remedy = "No precision would fit: free some memory"
    if lighter := precision_that_fits(
        part.providers, part.weight_bytes, provider, fits=lambda name: size_in(name) <= free
    ):
        remedy = f"Export with --precision {lighter}, which needs {size_text(size_in(lighter))}"
    raise OutOfMemoryError(
        f"The {folder.name} needs about {size_text(needed)} of memory on {provider.name}, and "
        f"{size_text(free)} is free. {remedy}. To try anyway, set {MEMORY_VARIABLE}."
    )


def fit_together(models: list[Model], parts: Iterable[Part] | None = None) -> bool:
    """Return whether `parts`, by default all that an image needs, can be loaded at once."""
    pool, defaults = models[0].pool, models[0].recipe.defaults
    needed = _size(_needed_parts(models).values() if parts is None else parts, pool)
    needed += defaults.width * defaults.height * WORKING_BYTES_PER_PIXEL
    free = free_memory(pool.provider, card=pool.card)
    if free is None or needed <= free:
        return True
    log.info(
        "Holding one graph at a time: together they need about %s, and %s is free.",
        size_text(needed),
        size_text(free),
    )
    return False


def make_room_for(model: Model, add_ons: list[Model]) -> None:
    """Turn on low memory if new add-ons, and what else is still to load, don't fit."""
    pool, parts, loaded = model.pool, _all_parts(add_ons), model.pool.loaded_parts
    if parts.keys() - loaded and not pool.low_memory:
        parts |= {model.folder / name: model.manifest.parts[name] for name in model.recipe.needs}
        pool.low_memory = not fit_together([model], [parts[new] for new in parts.keys() - loaded])


def has_room(
    models: list[Model], add_ons: Iterable[Manifest], pixels: int, others: Iterable[list[Model]]
) -> bool:
    """Return whether `models` can generate an image while other pipelines' stay loaded."""
    pool = models[0].pool
    free = free_memory(pool.provider, card=pool.card)
    if free is None or (pool.provider.is_gpu and not pool.provider.is_nvidia):
        return False  # its memory can't be measured
    if os.environ.get(MEMORY_VARIABLE):  # which states the memory for all of them
        free -= sum(map(_held, [models, *others]))
    parts = list(_needed_parts(models).values())
    parts += [part for manifest in add_ons for part in manifest.parts.values()]
    return _size(parts, pool) - _held(models) + pixels * WORKING_BYTES_PER_PIXEL <= free


def working_memory(model: Model, part: str, provider: Provider) -> int | None:
    """Return the bytes that a run of this part may take where `provider` computes, if known."""
    free = free_memory(provider, card=model.pool.card)
    if free is None or provider is not model.pool.provider:
        return free
    if os.environ.get(MEMORY_VARIABLE):  # which covers the weights too
        free -= _held([model])
    if model.folder / part not in model.pool.loaded_parts:
        free -= _size([model.manifest.parts[part]], model.pool)
    return max(free, 0)


def _held(models: list[Model]) -> int:
    """Return the bytes of these models' parts that are loaded."""
    pool, parts = models[0].pool, _all_parts(models)
    return _size((parts[folder] for folder in parts.keys() & pool.loaded_parts), pool)


def _all_parts(models: list[Model]) -> dict[Path, Part]:
    return {m.folder / name: part for m in models for name, part in m.manifest.parts.items()}


def _needed_parts(models: list[Model]) -> dict[Path, Part]:
    needed = [(model, name) for model in models for name in model.recipe.needs]
    needed += distinct_checkers(models)
    return {model.folder / name: model.manifest.parts[name] for model, name in needed}


def _size(parts: Iterable[Part], pool: SessionPool) -> int:
    def size(part: Part) -> int:
        may_widen = part.precision == "bf16" and (part.is_packed or not pool.provider.is_gpu)
        precision = "fp32" if may_widen and not pool.expects_kernels else part.precision
        stored = part.weight_bytes.get(precision, 0)
        return loaded_bytes(stored, precision, part.target, pool.provider)

    return sum(map(size, parts))
