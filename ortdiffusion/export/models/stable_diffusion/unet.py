"""The UNet of Stable Diffusion 1.x, 2.x and XL."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch

from ortdiffusion.arrays import Tensors
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.networks import Sizes, blocks
from ortdiffusion.export.networks.network import DenoiserNetwork
from ortdiffusion.export.networks.reference import DenoiserReference, TorchTensors, uniform
from ortdiffusion.export.precision.methods import CALIBRATED, FLOATS
from ortdiffusion.export.sources.source import Component
from ortdiffusion.runtime.models.stable_diffusion import STABLE_DIFFUSION_NAMING

TIME_EXAMPLES = dict.fromkeys(("timestep", "time_ids"), uniform(0, 999))
# The first stage makes this many skip connections, and the last stage reads them.
_SHALLOW_SKIPS = 2


class Context:
    """The prompt, as cross-attention reads it."""

    def __init__(self, layers: Layers, states: str) -> None:
        self._layers, self._states = layers, states

    def keys_and_values(self, attention: Module) -> list[str]:
        """Return the keys and values, which are the same at every step."""
        layers = self._layers
        dimensions = [*layers.graph.inputs[self._states][:2], attention.inner_dim]
        return [
            layers.graph.hand_over(
                "prompt", layers.name_of(module), layers.linear(module, self._states), dimensions
            )
            for module in (attention.to_k, attention.to_v)
        ]

    def for_each_prompt(self, x: str, rank: int) -> str:
        """Repeat `x` for each prompt. Until then, a guided step's two halves can be one row."""
        graph = self._layers.graph
        if not graph.staged or isinstance(graph.inputs[self._states][0], int):
            return x
        rows = graph.shape(self._states, 0, 1)
        return graph.op("Expand", x, graph.op("Concat", rows, [1] * (rank - 1), axis=0))


class UNet(DenoiserNetwork):
    has_stages = True
    latents_input, probe_side = "sample", 32
    class_names = ("UNet2DConditionModel",)
    free_keys = (
        "addition_embed_type_num_heads addition_time_embed_dim attention_head_dim "
        "block_out_channels conv_in_kernel conv_out_kernel cross_attention_dim downsample_padding "
        "dropout flip_sin_to_cos freq_shift in_channels layers_per_block norm_eps norm_num_groups "
        "num_attention_heads out_channels projection_class_embeddings_input_dim "
        "reverse_transformer_layers_per_block sample_size time_cond_proj_dim time_embedding_dim "
        "transformer_layers_per_block upcast_attention use_linear_projection"
    )
    key_choices: ClassVar = {
        "down_block_types": {"DownBlock2D", "CrossAttnDownBlock2D"},
        "up_block_types": {"UpBlock2D", "CrossAttnUpBlock2D"},
        "mid_block_type": {"UNetMidBlock2DCrossAttn", "UNetMidBlock2D", None},
        "addition_embed_type": {"text_time", None},
        "act_fn": {"silu", "swish"},
    }
    own_options = (*DenoiserNetwork.own_options, "prediction_type")
    naming = STABLE_DIFFUSION_NAMING
    is_convolutional = True
    methods = FLOATS | CALIBRATED

    def __init__(self, component: Component, time_id_count: int = 6) -> None:
        super().__init__(component)
        self._time_id_count = time_id_count
        self.reference = DenoiserReference(_run, TIME_EXAMPLES, inputs_of=_inputs_of)
        if self.config.time_cond_proj_dim:
            reason = "this model has guidance built in, and never runs a negative prompt"
            self.why_no_guidance_inside = reason

    def make_skeleton(self) -> Module:
        config = self.component.config
        if isinstance(config.get("cross_attention_dim"), list):
            raise self.unsupported("a cross_attention_dim for each block")
        check_time_embedding(config)
        return super().make_skeleton()

    def interface(self) -> dict[str, int]:
        return input_widths(self.config, self._time_id_count)

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, unet = layers.graph, self.skeleton
        x, context = declare_inputs(layers, sizes, self.interface())
        with graph.scope("time", precise=True):
            time = time_embedding(layers, unet, self._time_id_count)
            time = time_for_blocks(layers, unet, sizes, time)
        unit = partial(unet_layer, layers, time=time, context=context)

        def hand_over(stage: str, label: str, x: str, channels: int) -> str:
            return graph.hand_over(stage, label, x, layers.map_dimensions(sizes.latents(channels)))

        skips: list[str] = []
        top_width = self.config.block_out_channels[0]

        def keep(x: str) -> str:
            if len(skips) >= _SHALLOW_SKIPS:
                skips.append(x)
            else:
                wide = context.for_each_prompt(x, rank=4)
                skips.append(hand_over("first", f"skip_{len(skips)}", wide, top_width))
            return x if len(skips) < _SHALLOW_SKIPS else skips[-1]

        x = keep(layers.conv(unet.conv_in, layers.enter(x)))
        for block in unet.down_blocks:
            for index in range(len(block.resnets)):
                x = keep(unit(block, index, x, is_first=len(skips) < _SHALLOW_SKIPS))
            if block.downsamplers:
                x = keep(blocks.downsample(layers, block, x))
        for index in range(len(unet.mid_block.resnets) if unet.mid_block else 0):
            x = unit(unet.mid_block, index, x)
        for block in unet.up_blocks:
            for index, resnet in enumerate(block.resnets):
                if len(skips) == _SHALLOW_SKIPS:
                    x = hand_over("deep", "features", x, resnet.in_channels - top_width)
                with layers.inside(block):
                    if resnet.in_channels == 2 * resnet.out_channels:
                        x = layers.op("Concat", x, skips.pop(), axis=layers.channel_axis)
                    else:
                        x = graph.join(x, skips.pop(), layers.channel_axis, rank=4)
                    x = unit(block, index, x)
            if skips:  # an odd side was rounded up on the way down
                x = blocks.upsample(layers, block, x, layers.sides(skips[-1]))
        x = layers.conv(unet.conv_out, layers.group_norm(unet.conv_norm_out, x, silu=True))
        graph.output("out_sample", layers.leave(x), sizes.latents(self.config.out_channels))


def check_time_embedding(config: Mapping[str, Any]) -> None:
    """Raise if SDXL's time ids have no width. diffusers builds such a model, and can't run it."""
    if config.get("addition_embed_type") and not config.get("addition_time_embed_dim"):
        raise ValueError("it lacks addition_time_embed_dim")


def input_widths(config: Any, time_id_count: int) -> dict[str, int]:
    widths = {"sample": config.in_channels, "encoder_hidden_states": config.cross_attention_dim}
    if config.get("time_cond_proj_dim"):
        widths["timestep_cond"] = config.time_cond_proj_dim
    if config.addition_embed_type:
        embedded_ids = time_id_count * config.addition_time_embed_dim
        widths["text_embeds"] = config.projection_class_embeddings_input_dim - embedded_ids
        widths["time_ids"] = time_id_count
    return widths


def declare_inputs(layers: Layers, sizes: Sizes, widths: dict[str, int]) -> tuple[str, Context]:
    """Declare the timestep and these inputs, and return the latents and the prompt."""
    graph, widths = layers.graph, dict(widths)
    x = graph.input("sample", sizes.latents(widths.pop("sample")))
    graph.input("timestep", sizes.timesteps(), precise=True)
    states = graph.input(
        "encoder_hidden_states", [sizes.batch, sizes.sequence, widths.pop("encoder_hidden_states")]
    )
    for name, width in widths.items():
        graph.input(name, [sizes.batch, width], precise=name == "time_ids")
    return x, Context(layers, states)


def time_embedding(layers: Layers, model: Module, time_id_count: int) -> str:
    waves = sinusoids(layers, model.time_proj, "timestep")
    if model.time_embedding.cond_proj:
        guidance = layers.linear(model.time_embedding.cond_proj, "timestep_cond")
        waves = layers.op("Add", waves, guidance)
    embedding = blocks.perceptron(layers, model.time_embedding, waves)
    if not model.config.addition_embed_type:
        return embedding
    ids = sinusoids(layers, model.add_time_proj, "time_ids", time_id_count)
    added = layers.graph.join("text_embeds", ids, axis=1, rank=2)
    return layers.op("Add", embedding, blocks.perceptron(layers, model.add_embedding, added))


def time_for_blocks(layers: Layers, model: Module, sizes: Sizes, embedding: str) -> str:
    """Activate the embedding, and end its stage, which is fp32 where others are rounded."""
    dimensions = [sizes.batch, model.time_embedding.linear_2.out_features]
    activated = layers.activation("silu", embedding)
    return layers.graph.hand_over("time", "embedding", activated, dimensions)


def sinusoids(layers: Layers, module: Module, times: str, count: int | None = None) -> str:
    """Write diffusers' Timesteps. Each row of `times` may have a `count` of values."""
    shift, cos_first = module.downscale_freq_shift, module.flip_sin_to_cos
    waves = layers.sinusoids(times, module.num_channels, shift, cos_first)
    return layers.op("Reshape", waves, [-1, count * module.num_channels]) if count else waves


def unet_layer(
    layers: Layers,
    block: Module,
    index: int,
    x: str,
    time: str,
    context: Context,
    is_first: bool = False,
) -> str:
    """Write one resnet of a UNet's block, and the attention after it, if there is any."""
    x = blocks.resnet(layers, block.resnets[index], x, time)
    attentions = getattr(block, "attentions", [])
    if index >= len(attentions) or attentions[index] is None:
        return x
    if getattr(block, "has_cross_attention", False):
        return _map_transformer(layers, attentions[index], x, context, is_first)
    return blocks.map_attention(layers, attentions[index], x)


def _map_transformer(
    layers: Layers, module: Module, x: str, context: Context, is_first: bool
) -> str:
    with layers.inside(module):
        h = layers.to_tokens(layers.group_norm(module.norm, x), module.in_channels)
        h = layers.linear(module.proj_in, h)
        for block in module.transformer_blocks:
            h = _transformer_block(layers, block, h, context, is_first)
        h = layers.to_map(layers.linear(module.proj_out, h), module.in_channels, layers.sides(x))
        return layers.op("Add", h, x)


def _transformer_block(
    layers: Layers, block: Module, x: str, context: Context, is_first: bool
) -> str:
    with layers.inside(block):
        x = layers.op(
            "Add", blocks.attend(layers, block.attn1, layers.layer_norm(block.norm1, x)), x
        )
        if is_first:
            x = context.for_each_prompt(x, rank=3)
        h = layers.layer_norm(block.norm2, x)
        x = layers.op("Add", blocks.attend(layers, block.attn2, h, context.keys_and_values), x)
        gated, _, out = block.ff.net
        h = layers.geglu(gated.proj, layers.layer_norm(block.norm3, x))
        return layers.op("Add", layers.linear(out, h), x)


def _run(module: Module, inputs: TorchTensors) -> TorchTensors:
    inputs = dict(inputs)
    added = {name: inputs.pop(name) for name in ("text_embeds", "time_ids") if name in inputs}
    return {"out_sample": module(**inputs, added_cond_kwargs=added).sample}


def _inputs_of(positional: tuple[Any, ...], named: dict[str, Any]) -> Tensors:
    sample, timestep = positional
    given = {**named, **(named.get("added_cond_kwargs") or {})}
    given |= {"sample": sample, "timestep": timestep.expand(len(sample))}
    return {name: x.float().numpy() for name, x in given.items() if torch.is_tensor(x)}
