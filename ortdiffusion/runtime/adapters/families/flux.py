"""FLUX.1's layers in Black Forest Labs' code, and in XLabs' trainer."""

from ortdiffusion.runtime.adapters.families.black_forest import black_forest_names
from ortdiffusion.runtime.adapters.families.naming import Naming

_ENDS = {
    "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
    "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
}
_DOUBLE = {
    "img_mod.lin": "norm1.linear",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "processor.qkv_lora1": "attn.to_q attn.to_k attn.to_v",
    "processor.qkv_lora2": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "processor.proj_lora1": "attn.to_out.0",
    "processor.proj_lora2": "attn.to_add_out",
}
_SINGLE = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "processor.qkv_lora": "attn.to_q attn.to_k attn.to_v",
    "processor.proj_lora": "proj_out",
}

FLUX = Naming(
    title="FLUX.1",
    mark=r"(double|single)_blocks_\d+_(img_mod|txt_mod|modulation|processor)_"
    r"|single_transformer_blocks_\d+_(attn_to_[qkv]$|proj_|norm_linear)",
    spellings=black_forest_names(_ENDS, _DOUBLE, _SINGLE),
    proportions={r"single_blocks_\d+_linear1": 7, r"double_blocks_\d+_(img|txt)_mlp_0": 4},
    # These replace the norms' weights, and widen the first layer for a control picture.
    unsupported={"a control LoRA, as FLUX.1's Canny and Depth are": r"(key|query)_norm\.scale$"},
)
