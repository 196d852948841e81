"""FLUX.1's transformer: each block has its own modulation, from time, guidance and CLIP."""

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.rotary import Rotate
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.transformer import embed_time, project_heads
from ortdiffusion.export.networks.two_stream import (
    TIME_SCALE,
    Modulations,
    TwoStreamTransformer,
    cut_modulations,
)
from ortdiffusion.export.precision.methods import LARGE_DENOISER, in_blocks
from ortdiffusion.export.sources.presets import FLUX_DEV_LICENCE
from ortdiffusion.export.sources.source import Component
from ortdiffusion.runtime.models.flux import FLUX_NAMING

_DEV_LAYERS = 19
_GELU = "gelu_pytorch_tanh"


class FluxTransformer(TwoStreamTransformer):
    class_names = ("FluxTransformer2DModel",)
    free_keys = (
        "attention_head_dim axes_dims_rope guidance_embeds in_channels joint_attention_dim "
        "num_attention_heads num_layers num_single_layers out_channels pooled_projection_dim"
    )
    naming = FLUX_NAMING
    patch = 2
    # The CPU holds three numbers for each block, which with the usual 32 makes over 10 GB.
    methods = LARGE_DENOISER | {"int4": in_blocks(4, 128)}
    usual_tokens = 512

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        # Open models with guidance exist, but those derive from schnell and have fewer blocks.
        if self.guidance_width and self.config.num_layers == _DEV_LAYERS:
            self.licence = FLUX_DEV_LICENCE

    @property
    def guidance_width(self) -> int | None:
        """The width of the embedding of its guidance, if it takes that as an input."""
        width: int = self.skeleton.time_text_embed.time_proj.num_channels
        return width if self.config.guidance_embeds else None

    def make_skeleton(self) -> Module:
        model = self.diffusers_skeleton(self.class_names[0])
        if model.out_channels != model.config.in_channels:
            raise self.unsupported("a control image's channels, as Fill, Canny and Depth do")
        return model

    def interface(self) -> dict[str, int]:
        widths = super().interface() | {"pooled_projections": self.config.pooled_projection_dim}
        return widths | ({"guidance": 1} if self.guidance_width else {})

    def modulations(self, layers: Layers, sizes: Sizes) -> Modulations:
        graph, embedders = layers.graph, self.skeleton.time_text_embed

        def embedded(embedder: Module, value: str) -> str:
            scaled = layers.op("Mul", value, TIME_SCALE)
            waves = layers.sinusoids(scaled, embedders.time_proj.num_channels)
            return embed_time(layers, embedder, waves)

        pooled = graph.input("pooled_projections", [sizes.batch, self.config.pooled_projection_dim])
        with graph.scope("modulation", precise=True):
            x = embedded(embedders.timestep_embedder, "timestep")
            if self.guidance_width:
                guidance = graph.input("guidance", [sizes.batch], precise=True)
                x = layers.op("Add", x, embedded(embedders.guidance_embedder, guidance))
            x = layers.op("Add", x, embed_time(layers, embedders.text_embedder, pooled))
            x = layers.activation("silu", x)
        # The blocks' own layers are a quarter of the weights, so they take the graph's precision.
        return lambda norm: cut_modulations(layers, norm.linear, x)

    def feed_forward(self, layers: Layers, module: Module, x: str) -> str:
        first, _, last = module.net
        return layers.linear(last, layers.activation(_GELU, layers.linear(first.proj, x)))

    def attend_and_feed(self, layers: Layers, block: Module, x: str, rotate: Rotate) -> str:
        mixed = self.attend(layers, block.attn, *project_heads(layers, block.attn, x, rotate))
        fed = layers.activation(_GELU, layers.linear(block.proj_mlp, x))
        return layers.linear(block.proj_out, layers.graph.join(mixed, fed, axis=2, rank=3))
