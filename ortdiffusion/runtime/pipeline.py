"""`Pipeline`, an export that is open for generating from any thread, and its `Stream` of steps."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from ortdiffusion.arrays import Tensors
from ortdiffusion.errors import (
    CancelledError,
    ClosedError,
    ModelError,
    OrtDiffusionError,
    about,
    check_choice,
)
from ortdiffusion.interop.prompts import first_change, take_tags
from ortdiffusion.manifest import Manifest
from ortdiffusion.messages import Message, collecting, option, warn
from ortdiffusion.request import LoraChoices, Request, as_request, lora_choices
from ortdiffusion.runtime.adapters.branches import Adapters
from ortdiffusion.runtime.capabilities import Capabilities, capabilities_of
from ortdiffusion.runtime.engine.providers import Provider
from ortdiffusion.runtime.engine.selection import automatic_choices
from ortdiffusion.runtime.engine.session_pool import (
    Cancellation,
    SessionPool,
    Worker,
    start_provider,
)
from ortdiffusion.runtime.engine.sessions import Overrides
from ortdiffusion.runtime.generation.adapter_cache import AdapterCache
from ortdiffusion.runtime.generation.denoiser import encode_prompt
from ortdiffusion.runtime.generation.inputs import (
    CallerArrays,
    add_on_names,
    check_embeds_stand_alone,
    read_references,
)
from ortdiffusion.runtime.generation.loop import generate
from ortdiffusion.runtime.generation.plan import RunPlan, plan_run
from ortdiffusion.runtime.library import ModelInfo, fingerprints_of, info_of, locate, read_manifest
from ortdiffusion.runtime.memory import check_each_fits, fit_together, has_room, make_room_for
from ortdiffusion.runtime.model import Model, check_runs_here, check_threads
from ortdiffusion.runtime.models import FAMILIES, family_of
from ortdiffusion.runtime.models.family import Prompt
from ortdiffusion.runtime.results import Result, Step
from ortdiffusion.runtime.safety import Filter, callers_filters, distinct_checkers, is_flagged
from ortdiffusion.runtime.sampling.samplers import SAMPLERS

log = logging.getLogger(__name__)
T = TypeVar("T")


class Pipeline:
    """An open export that generates images. Graphs load when needed, and stay until `close()`.

    `model` and `refiner` are each a folder, a name under `models/`, a hub id or "demo".
    `low_memory` holds one graph at a time; None turns it on if they don't fit together.
    `kernels=False` runs bf16 and integers on ONNX Runtime's operators, which are slower on a CPU.
    Prompts can name the LoRAs in `lora_folder` in tags, and the embeddings in `embedding_folder`.
    For a hub id, `revision` is `model`'s branch, tag or commit, `on_download` is called with the
    bytes done and the total, and setting `cancel` stops the download with `CancelledError`.
    `safety_filter` gets each finished image, and returns True to withhold it. It applies as well
    as an export's safety checker, and runs on the pipeline's thread.
    Threads may share a pipeline: their generations take turns, a step at a time.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        provider: str = "auto",
        refiner: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        low_memory: bool | None = None,
        kernels: bool = True,
        lora_folder: str | os.PathLike[str] | None = None,
        embedding_folder: str | os.PathLike[str] | None = None,
        provider_options: Mapping[str, Any] | None = None,
        session_options: Mapping[str, Any] | None = None,
        revision: str | None = None,
        on_download: Callable[[int, int], object] | None = None,
        cancel: threading.Event | None = None,
        safety_filter: Filter | None = None,
    ) -> None:
        own_filters = callers_filters(safety_filter)
        check_threads(threads)
        overrides = Overrides(dict(provider_options or {}), dict(session_options or {}))
        find = partial(locate, on_download=on_download, cancel=cancel)
        folders = [find(model, revision=revision)]
        if refiner is not None:
            with about("refiner"):
                folders.append(find(refiner))
        manifests = list(map(read_manifest, folders))
        if provider == "auto":  # even one that isn't tried otherwise
            provider = next(filter(None, (m.packed_for for m in manifests)), provider)
        # From the parts, since a manifest's own list lacks later providers.
        usable = automatic_choices([p for m in manifests for p in m.parts.values()], kernels)
        chosen = start_provider(provider, usable, overrides.provider_settings, manifests[0].has_qdq)
        chosen = _for_prompt_lengths(chosen, manifests[0])
        self._pool = SessionPool(
            chosen, threads, bool(low_memory), overrides=overrides, allows_kernels=kernels
        )
        models = [Model(f, m, self._pool) for f, m in zip(folders, manifests, strict=True)]
        for opened in models:
            _check_can_generate(opened)
            _warn_of_fallback(chosen, opened.manifest)
        if refiner is not None:
            _check_can_refine(models[0], models[1])
        check_each_fits(models)
        if low_memory is None:
            self._pool.low_memory = not fit_together(models)
        self._model, self._models, self._threads = models[0], models, threads
        self._kernels = kernels
        self._fingerprints = fingerprints_of(models[:1])  # which every request's record has
        checkers = [partial(is_flagged, owner, part) for owner, part in distinct_checkers(models)]
        self._filters: list[Filter] = [*checkers, *own_filters]
        self._adapters = AdapterCache(models, lora_folder, embedding_folder)
        self._may_save_memory = low_memory is None
        self._worker, self._closed, self._closing = Worker(), threading.Event(), threading.Lock()

    @property
    def info(self) -> ModelInfo:
        return info_of(self._model.folder, self._model.manifest)

    @property
    def provider(self) -> str:
        return self._pool.provider.name

    @property
    def low_memory(self) -> bool:
        return self._pool.low_memory

    @property
    def threads(self) -> int | None:
        return self._threads

    @property
    def kernels(self) -> bool:
        """Whether the CPU kernels are allowed."""
        return self._kernels

    @property
    def is_loaded(self) -> bool:
        """Whether any of the pipeline's graphs is in memory."""
        return bool(self._pool.loaded)

    def capabilities(self) -> Capabilities:
        """Return what a request can ask for. This lists the folders of LoRAs and embeddings."""
        adapters = self._adapters
        return capabilities_of(self._models, adapters.lora_folder, adapters.embedding_folder)

    def generate(
        self,
        request: Request | str,
        /,
        *,
        cancel: threading.Event | None = None,
        safety_filter: Filter | None = None,
        **options: Any,
    ) -> Result:
        """Generate a prompt or a `Request`. Setting `cancel` stops it with `CancelledError`.

        Keywords are the fields of `Request`, and arrays of your own: `latents`, and what `encode`
        returns, with `negative_` before each name for the negative prompt. A `safety_filter`
        applies as well as the pipeline's. If every image is flagged, it raises `FlaggedError`.
        """
        with self._start(request, cancel, safety_filter, options, hands_over=False) as steps:
            return next(step.result for step in steps if step.result)

    def stream(
        self,
        request: Request | str,
        /,
        *,
        cancel: threading.Event | None = None,
        safety_filter: Filter | None = None,
        **options: Any,
    ) -> "Stream":
        """Return the steps of what `generate` does. Leaving the loop stops the work.

        Each image comes in `Step.finished` before the next one starts.
        """
        return self._start(request, cancel, safety_filter, options, hands_over=True)

    def generate_many(
        self, requests: Iterable[Request], /, *, cancel: threading.Event | None = None
    ) -> list[Result | OrtDiffusionError]:
        """Return each request's result, or its error. The images are those of `generate`.

        Each network does its work for all of them in turn, so `low_memory` loads it only once.
        """
        cancellation = self._cancellation(cancel)
        runs = {n: self._steps(as_request(request, {})) for n, request in enumerate(requests)}
        outcomes: dict[int, Result | OrtDiffusionError] = {}
        while unfinished := [number for number in runs if number not in outcomes]:
            for number in unfinished:
                try:
                    while step := self._run(partial(next, runs[number], None), cancellation):
                        if step.result:
                            outcomes[number] = step.result
                except CancelledError:
                    raise
                except OrtDiffusionError as error:
                    outcomes[number] = error
        return [outcomes[number] for number in runs]

    def encode(self, request: Request | str, /, **options: Any) -> Tensors:
        """Return the prompt's embeddings, as keywords for `generate`."""
        checked = as_request(request, options)

        def run() -> Tensors:
            prompt, (model, *_) = self._adapters.adapt(checked)
            is_scheduled = family_of(model).has_prompt_syntax and checked.weighting
            if is_scheduled and (part := first_change(prompt)):
                cause = "Embeddings can't change between steps"
                warn(f"{cause}, so {part!r} is read as words.", "prompt")
            references, _ = read_references(model, checked)
            check_embeds_stand_alone(model, references)
            embeds = encode_prompt(model, Prompt(prompt, "prompt", checked))
            return {name: values.copy() for name, values in embeds.items()}

        return self._run(run)

    def set_loras(self, loras: LoraChoices = ()) -> None:
        """Set the LoRAs of later requests that name none: files, or (file, scale) pairs."""
        self._run(partial(self._adapters.choose, lora_choices(loras)))

    def unload(self) -> None:
        """Give the graphs' memory back. They load again when they are next needed."""
        if self.is_loaded:
            self._run(self._pool.unload)

    def make_room(self, request: Request, others: Iterable["Pipeline"]) -> None:
        """Unload other pipelines, in the order given, until there is memory for this request."""
        if loaded := [other for other in others if other is not self and other.is_loaded]:
            add_ons = [read_manifest(locate(name)) for _, name in add_on_names(request)]
            own = self._model.recipe.defaults
            area = (request.width or own.width) * (request.height or own.height)
            pixels = round(area * (request.hires or 1) ** 2)
            while loaded and not has_room(
                self._models, add_ons, pixels, [p._models for p in loaded]
            ):
                log.info("Unloading %s, for lack of memory.", loaded[0].info.name)
                loaded.pop(0).unload()

    def close(self) -> None:
        """Cancel what is running, and give the memory back."""
        with self._closing:
            if not self._closed.is_set():
                self._closed.set()
                try:
                    if not self._worker.is_inherited:  # or the sessions are the parent's
                        self._worker.run(self._unload, Cancellation())
                finally:
                    self._worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(
        self,
        request: Request | str,
        cancel: threading.Event | None,
        safety_filter: Filter | None,
        options: dict[str, Any],
        hands_over: bool,
    ) -> "Stream":
        arrays, filters = CallerArrays.take(options), callers_filters(safety_filter)
        start = partial(self._plan, as_request(request, options), arrays, filters)
        cancellation = self._cancellation(cancel)
        return Stream(self._run(start, cancellation), self._run, cancellation, hands_over)

    def _plan(self, request: Request, arrays: CallerArrays, filters: list[Filter]) -> RunPlan:
        if request.lora is None and self._adapters.chosen:
            request = replace(request, lora=self._adapters.chosen)
        with collecting(warnings := list[Message]()):
            if self._model.recipe.is_refiner and request.image is None:
                remedy = f"after a base model, or from {option('image')}"
                warn(f"This is a refiner: it works best {remedy}.", "image")
            prompt, models = self._adapters.adapt(request)
            plan = plan_run(models, request, prompt, arrays)
        # An add-on's graphs stay loaded until a request comes without it.
        folders = {add_on.folder for add_on in plan.add_ons}
        self._pool.unload(lambda graph: bool(graph.owner) and graph.path.parents[1] not in folders)
        if self._may_save_memory:
            make_room_for(self._model, plan.add_ons)
        fingerprints = self._fingerprints | fingerprints_of(
            filter(None, [plan.refiner, *plan.add_ons])
        )
        filters = self._filters + filters
        return replace(plan, filters=filters, fingerprints=fingerprints, warnings=warnings)

    def _steps(self, request: Request) -> Iterator[Step | None]:
        yield from generate(self._plan(request, CallerArrays(), []))

    def _run(self, job: Callable[[], T], cancellation: Cancellation | None = None) -> T:
        cancellation = cancellation or self._cancellation()
        return self._worker.run(partial(self._pool.run_job, cancellation, job), cancellation)

    def _cancellation(self, cancel: threading.Event | None = None) -> Cancellation:
        if self._closed.is_set():
            raise ClosedError("This pipeline is closed. Open a new one.")
        return Cancellation(self._closed, cancel)

    def _unload(self) -> None:
        self._adapters.choose(())
        for model in self._models:
            model.close()
        self._pool.unload()


class Stream:
    """The steps of one generation. Nothing runs between two calls of `next`."""

    def __init__(
        self, plan: RunPlan, run: Callable[..., Any], cancellation: Cancellation, hands_over: bool
    ) -> None:
        self.request = plan.recorded  # with the seed and all defaults filled in
        self.image_size = tuple(plan.image_size)  # the width and height of the finished images
        self.drawn_size = tuple(plan.passes[-1].size)  # the largest that the denoiser works at
        # The width and height at which the model reads each of its reference images.
        self.reference_sizes = [image.size for image in plan.references]
        self.fingerprints = dict(plan.fingerprints)  # of its models and add-ons, by name
        self._steps, self._run = filter(None, generate(plan, hands_over)), run
        self._cancellation, self._is_over = cancellation, False
        self._model = plan.passes[0].model.adapted(Adapters())  # so that no LoRA outlives the steps

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        steps = self._steps
        if self._is_over:
            raise StopIteration
        try:
            step: Step = self._run(partial(next, steps), self._cancellation)
        except BaseException:
            self._end()
            raise
        if step.result:
            self._end()
            return step
        return replace(step, _preview=lambda quick: self._run(partial(step._preview, quick)))

    def count_tokens(self) -> int:
        """Return the number of tokens in the text of both prompts, without LoRA tags."""
        tokenizer = self._run(partial(self._model.tokenizer, self._model.parts_with("prompt")[0]))
        texts = (take_tags(self.request.prompt)[0], self.request.negative or "")
        return sum(len(tokenizer.encode(text)) for text in texts)

    def close(self) -> None:
        """Stop the generation, from any thread. Asking for a step then raises `CancelledError`."""
        self._cancellation.cancel()
        self._steps = filter(None, ())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end(self) -> None:
        self._is_over = True
        self.close()


def adapter_folders_of(pipeline: Pipeline) -> dict[str, Path | None]:
    """Return the folders in which a pipeline finds LoRAs and embeddings, by their options."""
    adapters = pipeline._adapters
    return {"lora": adapters.lora_folder, "embedding": adapters.embedding_folder}


def _for_prompt_lengths(provider: Provider, manifest: Manifest) -> Provider:
    """Leave shapes open where prompts aren't padded, or each prompt would load the graphs anew."""
    if not provider.static_shapes or manifest.has_padded_prompts:
        return provider
    log.warning(
        "The %s provider wants fixed shapes, and this model's change with each prompt, so it may "
        "be slow or leave work to the CPU. Export it with --static.",
        provider.name,
    )
    return replace(provider, static_shapes=False)


def _warn_of_fallback(provider: Provider, manifest: Manifest) -> None:
    for name, part in manifest.parts.items():
        is_8_bit_qdq = part.target == "portable" and part.activation_bits != 16
        if part.precision in provider.fallback_precisions and not is_8_bit_qdq:
            log.warning(
                f"The {provider.name} provider leaves the {name}'s {part.precision} matmuls to "
                f"{provider.fallback}. That alone is likely faster."
            )


def _check_can_generate(model: Model) -> None:
    check_choice("sampler in the manifest", model.recipe.defaults.sampler, SAMPLERS)
    if model.manifest.family not in FAMILIES:
        raise ModelError(
            f"{model.folder} is of the unknown family {model.manifest.family!r}. "
            "Upgrade ortdiffusion."
        )
    check_runs_here(model)


def _check_can_refine(base: Model, refiner: Model) -> None:
    if base.manifest.family != refiner.manifest.family:
        fault = f"it is of the {refiner.manifest.family} family, not {base.manifest.family}"
    elif base.recipe.latents != refiner.recipe.latents:
        fault = "their latents differ in shape or scale"
    elif refiner.recipe.is_inpainting:
        fault = "it is an inpainting model"
    else:
        return
    raise ModelError(
        f"{refiner.folder.name} can't refine {base.folder.name}: {fault}. "
        "Use a refiner made for this model, as sdxl-refiner is for sdxl.",
        field="refiner",
    )
