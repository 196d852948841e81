"""FLUX.2's layers in Black Forest Labs' code."""

from ortdiffusion.runtime.adapters.families.black_forest import black_forest_names
from ortdiffusion.runtime.adapters.families.naming import Naming

_ENDS = {
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
}
_DOUBLE = {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_SINGLE = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}

FLUX2 = Naming(
    title="FLUX.2",
    mark=r"(double|single)_stream_modulation|single_transformer_blocks_\d+_attn_to_(qkv_mlp|out$)"
    r"|transformer_blocks_\d+_ff(_context)?_linear_",
    spellings=black_forest_names(_ENDS, _DOUBLE, _SINGLE),
    proportions={r"single_blocks_\d+_linear1": 9, r"double_blocks_\d+_(img|txt)_mlp_0": 6},
)
