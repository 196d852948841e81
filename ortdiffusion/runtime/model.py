"""An export folder opened for running, and its denoiser run stage by stage."""

import copy
import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, Size, Tensors, Values
from ortdiffusion.errors import InputError, ModelError, SetupError, about, check_whole
from ortdiffusion.manifest import (
    DATA_FILE,
    GRAPH_FILE,
    KERNELS_VARIANT,
    LORA_VARIANT,
    STAGE_FILE,
    Manifest,
    Part,
    Recipe,
    Role,
    variant_of,
)
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph import Edit, reading
from ortdiffusion.onnxgraph.layouts import StoredWeights
from ortdiffusion.runtime.adapters.branches import Adapters
from ortdiffusion.runtime.engine.graph_files import Excerpt, GraphFile
from ortdiffusion.runtime.engine.providers import Provider, providers_for
from ortdiffusion.runtime.engine.session_pool import SessionPool
from ortdiffusion.runtime.tokenizer import PromptTokenizer

_CACHED_PROMPTS = 16  # a language model's takes up to 25 MB
_EMBEDDINGS = ("prompt_embeds", "text_embeds", "pooler_output")
_PROMPT, _TIME, FIRST, _DEEP, _LAST = map(
    STAGE_FILE.format, ("prompt", "time", "first", "deep", "last")
)


class Layer(NamedTuple):
    """A hidden state of CLIP. The last is 1 from the end."""

    from_end: int
    is_normed: bool


class Model:
    """An open export folder: a base model or an add-on, whose `owner` is its base model."""

    def __init__(
        self, folder: Path, manifest: Manifest, pool: SessionPool, owner: "Model | None" = None
    ) -> None:
        manifest.check_files(folder)
        self.folder = folder.absolute()  # graphs load late, perhaps after a change of directory
        self.manifest, self.pool, self.adapters = manifest, pool, Adapters()
        self._owner = owner.folder if owner else None
        self._has_padded_prompts = (owner or self).manifest.has_padded_prompts
        self._edits: tuple[Edit, ...] = ()  # of its denoiser
        self._files: dict[tuple[str, str, Excerpt | None], GraphFile] = {}
        # Its adapted copies share these.
        self.tables: dict[str, Array] = {}  # worked out when first needed
        self._parts_with_sites: set[str] = set()
        self._tokenizers: dict[str, PromptTokenizer] = {}
        self._encoded: dict[object, Tensors] = {}  # the most recently used last

    @property
    def recipe(self) -> Recipe:
        return self.manifest.require_recipe(self.folder)

    @property
    def denoiser(self) -> str:
        return self.parts_with("step")[0]

    def parts_with(self, *roles: Role) -> list[str]:
        """Return the parts with one of these roles that every image needs."""
        return [name for name in self.recipe.needs if self.manifest.parts[name].role in roles]

    def has_part(self, part: str) -> bool:
        """Return whether an optional part is there. A pack or a user may have removed it."""
        return part in self.manifest.parts and (self.folder / part).is_dir()

    def check_has_part(self, part: str, purpose: str, field: str | None = None) -> None:
        if not self.has_part(part):
            raise ModelError(
                f"{self.folder} has no {part}, so it can't {purpose}. Export the model again, "
                "or pack it without --text-only.",
                field=field,
            )

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        width, height = size.divided(self.recipe.latents.downscale)
        return self.recipe.latents.channels, height, width

    def adapted(self, adapters: Adapters) -> "Model":
        """Return the model with this LoRA and these embeddings."""
        model = copy.copy(self)
        model.adapters, model._files = adapters, {}
        return model

    def edited(self, edits: Sequence[Edit]) -> "Model":
        """Return the model with these changes to its denoiser's graphs."""
        self.check_takes_adapters(self.denoiser)
        model = self.adapted(self.adapters)
        model._edits = tuple(edits)
        return model

    def run(
        self,
        part: str,
        inputs: Values,
        file: str = GRAPH_FILE,
        keep: bool = False,
        excerpt: Excerpt | None = None,
    ) -> Values:
        """Return the outputs as finite float32 arrays, or if `keep` as they are on the device."""
        if (key := (part, file, excerpt)) not in self._files:
            self._files[key] = self.graph(part, file, excerpt)
        if factors := self.adapters.feeds.get(part):
            inputs = inputs | factors
        return self.pool.run(self._files[key], inputs, keep)

    def graph(self, part: str, file: str = GRAPH_FILE, excerpt: Excerpt | None = None) -> GraphFile:
        """Return the graph that `run` opens, for this provider and with this model's adapters."""
        provider, described = self.pool.provider, self.manifest.parts[part]
        branches = self.adapters.sizes(part, fixed=provider.compiles)
        edits = self._edits if described.role == "step" else ()
        is_written = f"{part}/{variant_of(file, KERNELS_VARIANT)}" in self.manifest.files
        has_kernels = is_written and self.pool.runs_kernels(described)
        is_adapted = bool(branches or edits)
        file = file_to_open(self.manifest, part, file, provider, is_adapted, has_kernels)
        records = (self.manifest.files.get(f"{part}/{name}") for name in (file, DATA_FILE))
        content = [record.sha256 for record in records if record]
        content += [repr(branches)] if branches else []
        content += map(repr, [excerpt] if excerpt else edits)
        return GraphFile(
            path=self.folder / part / file,
            part=described,
            digest=hashlib.sha256(" ".join(content).encode()).hexdigest()[:32],
            has_padded_prompts=self._has_padded_prompts,
            branches=branches,
            edits=edits,
            owner=self._owner,
            excerpt=excerpt,
        )

    def encode(self, part: str, ids: tuple[int, ...], layer: Layer | None) -> Tensors:
        """Return a text encoder's outputs, cached, with the hidden state of `layer` as `states`."""
        is_adapted = part in self.adapters.lora or min(ids) < 0
        key = (part, ids, layer, self.adapters.key if is_adapted else None)
        self._encoded[key] = self._encoded.pop(key, {}) or self.run_encoder(part, ids, layer)
        if len(self._encoded) > _CACHED_PROMPTS:
            del self._encoded[next(iter(self._encoded))]
        return self._encoded[key]

    def run_encoder(
        self, part: str, ids: tuple[int, ...], layer: Layer | None, images: Tensors | None = None
    ) -> Tensors:
        """Return what `encode` does, uncached. `images` are the inputs for image tokens."""
        row, vectors = self.adapters.token_inputs(part, ids)
        others = images or self._without_images(part, len(ids))
        results = self.run(part, {"input_ids": row, **vectors, **others})
        outputs: Tensors = {name: results[name] for name in _EMBEDDINGS if name in results}
        if layer:
            states = _hidden_states(results, layer.is_normed)
            if (excess := layer.from_end - len(states)) > 0:
                limit = "this model's layers"
                has_one_state = "penultimate_hidden_state" in results or len(results) == 1
                if has_one_state and "hidden_states" not in results:
                    limit = "an export with --no-hidden-states has"
                cause = f"The clip skip is more than {limit}"
                raise InputError(f"{cause}. Lower it by {excess}.", field="clip_skip")
            outputs["states"] = states[-layer.from_end].copy()
        for values in outputs.values():
            values.flags.writeable = False  # later requests get these same arrays
        return outputs

    def tokenizer(self, part: str) -> PromptTokenizer:
        if part not in self._tokenizers:
            tokenization = self.manifest.parts[part].tokenization
            if tokenization is None:
                raise ModelError(f"{self.folder / part} has no tokenizer. Export the model again.")
            folder = self.folder / tokenization.folder
            self._tokenizers[part] = PromptTokenizer(folder, tokenization)
        return self._tokenizers[part]

    def weights(self) -> dict[str, StoredWeights]:
        """Return the parameters of each part that a LoRA may change."""
        parts = self.manifest.with_role("prompt", "step")
        return {part: StoredWeights(self.folder, self.manifest, part) for part in parts}

    def check_takes_adapters(self, part: str) -> None:
        """Raise unless the part's graphs list sites for LoRAs and add-ons."""
        if part in self._parts_with_sites:
            return
        provider = self.pool.provider
        in_stages = runs_in_stages(self.manifest.parts[part], provider)  # a pack has only those
        file = _LAST if in_stages else GRAPH_FILE
        file = file_to_open(self.manifest, part, file, provider, is_adapted=True)
        with reading(self.folder / part / file) as graph:
            graph.sites()
        self._parts_with_sites.add(part)

    def takes_adapters(self, part: str) -> bool:
        try:
            self.check_takes_adapters(part)
        except InputError:
            return False
        return True

    def close(self) -> None:
        self._encoded.clear()
        self._tokenizers.clear()

    def _without_images(self, part: str, length: int) -> Tensors:
        """Return the further inputs of an encoder that can read images, for text alone."""
        width = self.manifest.parts[part].interface.get("image_features")
        if not width or self.manifest.static:
            return {}
        return {
            "position_ids": np.arange(length, dtype=np.float32)[None, :, None].repeat(3, 2),
            "image_mask": np.zeros((1, length), np.float32),
            "image_features": np.zeros((1, length, width), np.float32),
        }


class Stages:
    """A denoiser that runs stage by stage, with its conditions kept where the provider computes.

    `prompt` runs once for all steps, and `first` takes one row of latents for both prompts. With
    `keep`, the outputs stay on the device too.
    """

    def __init__(self, model: Model, part: str, conditions: Tensors, keep: bool = False) -> None:
        self._model, self._part, self._keep = model, part, keep
        # A ControlNet does all of its work on the latents in the last stage.
        self._between = (FIRST, _DEEP) if model.manifest.parts[part].role == "step" else ()
        self._conditions: Values = dict(conditions)
        self._prompt: Values = {}

    def __call__(self, inputs: Tensors) -> Tensors:
        run, values = partial(self._model.run, self._part), self.prepare(inputs)
        for file in self._between:
            values |= run(values, file, keep=True)
        return run(values, _LAST, keep=self._keep)

    def prepare(self, inputs: Tensors) -> Values:
        """Return all that the first stage to work on the latents takes."""
        run = partial(self._model.run, self._part, keep=True)
        self._prompt = self._prompt or run(self._conditions, _PROMPT)
        values = self._conditions | self._prompt | inputs
        return values | run(values, _TIME)


def file_to_open(
    manifest: Manifest,
    part: str,
    file: str,
    provider: Provider,
    is_adapted: bool,
    has_kernels: bool = False,
) -> str:
    """Return the variant of a graph's file that suits the provider, or else the file itself."""
    variants = (
        KERNELS_VARIANT if has_kernels else None,
        provider.variant_for(manifest.parts[part]),
        LORA_VARIANT if is_adapted else None,
    )
    names = (variant_of(file, variant) for variant in variants if variant)
    return next((name for name in names if f"{part}/{name}" in manifest.files), file)


def runs_in_stages(part: Part, provider: Provider) -> bool:
    """Return whether a denoiser's stages run in place of its whole graph."""
    # Without device buffers, features would cross to the host and back between stages.
    stays_on_device = provider.device is not None or not provider.is_gpu
    return part.has_stages and part.cfg == "host" and stays_on_device


@about("threads")
def check_threads(threads: int | None) -> None:
    if threads is not None:
        check_whole(option("threads"), threads, 1, 1024)


def check_runs_here(model: Model) -> None:
    """Raise unless the pool's provider can run every part."""
    provider = model.pool.provider.name
    if (packed_for := model.manifest.packed_for) not in (None, provider):
        raise SetupError(
            f"{model.folder.name} is packed for the {packed_for} provider. Use that, or pack the "
            f"whole export with --provider {provider}.",
            field="provider",
        )
    if not (usable := providers_for(model.manifest.parts.values())):
        raise ModelError(f"No provider runs {model.folder}. Upgrade ortdiffusion, or export again.")
    if provider not in usable:
        raise SetupError(
            f"{model.folder.name} runs on {', '.join(usable)}, not on "
            f"{provider}. Use one of those, or export it with another --precision or --target.",
            field="provider",
        )


def _hidden_states(outputs: Tensors, normed: bool) -> list[Array]:
    if (stack := outputs.get("normed_hidden_states" if normed else "hidden_states")) is not None:
        return list(stack.swapaxes(0, 1))
    if not normed and "penultimate_hidden_state" in outputs:  # no family reads the last unnormed
        return [outputs["penultimate_hidden_state"]] * 2
    # As optimum-onnx writes them.
    numbered = [values for name, values in outputs.items() if name.startswith("hidden_states.")]
    return [outputs["last_hidden_state"]] if normed else numbered
