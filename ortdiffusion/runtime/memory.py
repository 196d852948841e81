"""Whether graphs fit in memory: together, one at a time, or only at another precision."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping

from ortdiffusion.errors import OutOfMemoryError, size_text
from ortdiffusion.manifest import PRECISIONS, Manifest, Part, is_qdq
from ortdiffusion.runtime.engine.machine import MEMORY_VARIABLE, free_memory
from ortdiffusion.runtime.engine.providers import Provider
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
    """Return the most exact one that the provider can run. `limits` is as `Part.providers`."""
    usable = [name for name in PRECISIONS if name in offered]
    usable = [name for name in usable if provider.can_run(name, "ort", limits.get(name))]
    return next(filter(fits, usable), None)


def fit_together(models: list[Model]) -> bool:
    return _fit(models[0], [part for _, part in _parts(models)])


def _fit(model: Model, parts: list[Part]) -> bool:
    provider, defaults = model.pool.provider, model.recipe.defaults
    needed = sum(_loaded(part, part.precision, provider) for part in parts)
    needed += defaults.width * defaults.height * WORKING_BYTES_PER_PIXEL
    free = free_memory(provider, card=model.pool.card)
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
    pool, loaded = model.pool, {path.parent for path in model.pool.loaded}
    parts = {each.folder / n: part for each in add_ons for n, part in each.manifest.parts.items()}
    if parts.keys() - loaded and not pool.low_memory:
        parts |= {model.folder / name: model.manifest.parts[name] for name in model.recipe.needs}
        pool.low_memory = not _fit(model, [parts[folder] for folder in parts.keys() - loaded])


def has_room(
    models: list[Model], add_ons: Iterable[Manifest], pixels: int, others: Iterable[list[Model]]
) -> bool:
    """Tell whether these can draw an image while other pipelines' models stay loaded."""
    pool = models[0].pool
    free = free_memory(pool.provider, card=pool.card)
    if free is None or (pool.provider.is_gpu and not pool.provider.is_nvidia):
        return False  # its memory can't be measured
    if os.environ.get(MEMORY_VARIABLE):  # which states the memory for all of them
        free -= sum(map(_held, [models, *others]))
    parts = [part for _, part in _parts(models)]
    parts += [part for manifest in add_ons for part in manifest.parts.values()]
    needed = sum(_loaded(part, part.precision, pool.provider) for part in parts) - _held(models)
    return needed + pixels * WORKING_BYTES_PER_PIXEL <= free


def working_memory(model: Model, part: str, provider: Provider) -> int | None:
    """Return the bytes that a run of this part may take where `provider` computes, if known."""
    pool, described = model.pool, model.manifest.parts[part]
    free = free_memory(provider, card=pool.card)
    if free is None or provider is not pool.provider:
        return free
    if os.environ.get(MEMORY_VARIABLE):  # which covers the weights too
        free -= _held([model])
    if all(path.parent != model.folder / part for path in pool.loaded):
        free -= _loaded(described, described.precision, provider)
    return max(free, 0)


def _held(models: list[Model]) -> int:
    pool = models[0].pool
    parts = {each.folder / n: part for each in models for n, part in each.manifest.parts.items()}
    loaded = (parts[folder] for folder in parts.keys() & {path.parent for path in pool.loaded})
    return sum(_loaded(part, part.precision, pool.provider) for part in loaded)


def check_each_fits(models: list[Model]) -> None:
    provider = models[0].pool.provider
    free = free_memory(provider, with_swap=True, card=models[0].pool.card)
    name, part = max(_parts(models), key=lambda pair: _loaded(pair[1], pair[1].precision, provider))
    needed = _loaded(part, part.precision, provider)
    if free is None or needed <= free:
        return
    lighter = precision_that_fits(
        part.providers,
        part.weight_bytes,
        provider,
        lambda precision: _loaded(part, precision, provider) <= free,
    )
    remedy = "No precision would fit: free some memory"
    if lighter:
        size = size_text(_loaded(part, lighter, provider))
        remedy = f"Export with --precision {lighter}, which needs {size}"
    raise OutOfMemoryError(
        f"The {name} needs about {size_text(needed)} of memory on {provider.name}, and "
        f"{size_text(free)} is free. {remedy}. To try anyway, set {MEMORY_VARIABLE}."
    )


def _parts(models: list[Model]) -> list[tuple[str, Part]]:
    needed = [(model, name) for model in models for name in model.recipe.needs]
    return [(name, each.manifest.parts[name]) for each, name in needed + distinct_checkers(models)]


def _loaded(part: Part, precision: str, provider: Provider) -> int:
    return loaded_bytes(part.weight_bytes.get(precision, 0), precision, part.target, provider)
