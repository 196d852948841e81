"""FLUX.2's transformer: all blocks of a kind share one modulation, and no layer has a bias."""

import re
from pathlib import Path

from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.rotary import Rotate
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.transformer import embed_time, placed
from ortdiffusion.export.networks.two_stream import (
    TIME_SCALE,
    Modulations,
    TwoStreamTransformer,
    cut_modulations,
)
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.presets import KLEIN_9B_LICENCE
from ortdiffusion.export.sources.source import Component
from ortdiffusion.model_names import is_klein_kv
from ortdiffusion.runtime.models.flux2 import FLUX2_NAMING

_TEXT_WIDTH_OF_9B = 12288
# The keys of a file's metadata that name its model. Others may hold a whole workflow.
_NAMING_KEY = re.compile(r"(architecture|base_model|finetune|name|title|version)$")


class Flux2Transformer(TwoStreamTransformer):
    class_names = ("Flux2Transformer2DModel",)
    free_keys = (
        "attention_head_dim axes_dims_rope eps guidance_embeds in_channels joint_attention_dim "
        "mlp_ratio num_attention_heads num_layers num_single_layers out_channels rope_theta "
        "timestep_guidance_channels"
    )
    naming = FLUX2_NAMING
    text_axis = 3

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        _refuse_kv(component.source.label, *_names_of(component))
        self.weights.check_fine_tune = refuse_kv_file
        if component.config.get("joint_attention_dim") == _TEXT_WIDTH_OF_9B:
            self.licence = KLEIN_9B_LICENCE

    def make_skeleton(self) -> Module:
        if self.component.config.get("guidance_embeds", True):
            raise self.unsupported("a guidance embedding, as FLUX.2-dev does")
        return super().make_skeleton()

    def modulations(self, layers: Layers, sizes: Sizes) -> Modulations:
        model = self.skeleton
        # In fp32, since their rounding errors would be the same in every block.
        with layers.graph.scope("modulation", precise=True):
            time = layers.op("Mul", "timestep", TIME_SCALE)
            time = layers.sinusoids(time, self.config.timestep_guidance_channels)
            time = embed_time(layers, model.time_guidance_embed.timestep_embedder, time)
            time = layers.activation("silu", time)
            image, text, single, final = (
                cut_modulations(layers, each.linear, time)
                for each in (
                    model.double_stream_modulation_img,
                    model.double_stream_modulation_txt,
                    model.single_stream_modulation,
                    model.norm_out,
                )
            )
        by_norm = {model.norm_out: final}
        for block in model.transformer_blocks:
            by_norm |= {block.norm1: image, block.norm1_context: text}
        by_norm |= {block.norm: single for block in model.single_transformer_blocks}
        return by_norm.__getitem__

    def feed_forward(self, layers: Layers, module: Module, x: str) -> str:
        halves = [module.linear_out.in_features] * 2
        gate, values = layers.chunks(layers.linear(module.linear_in, x), halves)
        return layers.linear(module.linear_out, _swiglu(layers, gate, values))

    def attend_and_feed(self, layers: Layers, block: Module, x: str, rotate: Rotate) -> str:
        module = block.attn
        widths = [module.inner_dim] * 3 + [module.mlp_hidden_dim] * 2
        fused = layers.linear(module.to_qkv_mlp_proj, x)
        query, key, value, gate, values = layers.chunks(fused, widths)
        query = placed(layers, module, query, module.norm_q, rotate)
        key = placed(layers, module, key, module.norm_k, rotate)
        mixed = self.attend(layers, module, query, key, value)
        both = layers.graph.join(mixed, _swiglu(layers, gate, values), axis=2, rank=3)
        return layers.linear(module.to_out, both)


def refuse_kv_file(file: Checkpoint) -> None:
    """Raise if the file's name, folder or metadata says that it is klein's KV version."""
    names = (value for key, value in file.metadata.items() if _NAMING_KEY.search(key))
    _refuse_kv(file.label, file.label, *names, *_klein_folders(file.path))


def _names_of(component: Component) -> list[str]:
    """Return all that names a model before its weights are downloaded, with any --config."""
    source = component.source
    configs = source.base or source
    origin = str(component.config.get("_name_or_path", "")).replace("\\", "/")
    folders = (*_klein_folders(configs.folder), *_klein_folders(Path(origin)))
    return [source.label, configs.label, configs.prefix, *folders]


def _klein_folders(path: Path | None) -> list[str]:
    """Return the parts of a path that are named after klein, as those of the hub's cache are."""
    return [part for part in (path.parts if path else ()) if "klein" in part.lower()]


def _refuse_kv(label: str, *names: str) -> None:
    # It has the tensors and the configs of the plain 9B, and would misread every reference.
    if name := next(filter(is_klein_kv, names), None):
        raise ModelError(
            f"{label} is FLUX.2-klein's KV version, by the name {name[:100]!r}. Its attention for "
            "references isn't supported. Use black-forest-labs/FLUX.2-klein-9B, or if this is "
            "that model, take KV out of the name."
        )


def _swiglu(layers: Layers, gate: str, values: str) -> str:
    return layers.op("Mul", layers.activation("silu", gate), values)
