"""Checkpoints with random weights, keyed and laid out as the published ones are.

For a full-size one: python -m tests.support.checkpoints CONFIG_FOLDER OUTPUT_FOLDER
"""

import math
import shutil
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.paths import DEMO_SOURCE, read_json, write_json
from tests.support.vocabularies import (
    QWEN_VOCABULARY_SIZE,
    write_clip_tokenizer,
    write_qwen_tokenizer,
)

OLD_VAE_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
VAE = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [8, 16, 16, 16],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "latent_channels": 4,
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "sample_size": 64,
}
XL_VAE = VAE | {"scaling_factor": 0.13025, "force_upcast": True}
TINY_VAE = {
    "_class_name": "AutoencoderTiny",
    "decoder_block_out_channels": [8] * 4,
    "encoder_block_out_channels": [8] * 4,
    "num_decoder_blocks": [1] * 4,
    "num_encoder_blocks": [1] * 4,
}
UNET = {
    "_class_name": "UNet2DConditionModel",
    "attention_head_dim": 2,
    "block_out_channels": [16, 32, 32],
    "cross_attention_dim": 32,
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "sample_size": 8,
}
XL_UNET = UNET | {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "attention_head_dim": [2, 4],
    "block_out_channels": [16, 32],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2],
    "use_linear_projection": True,
    "upcast_attention": None,
}
CLIP = {
    "architectures": ["CLIPTextModel"],
    "model_type": "clip_text_model",
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 1,
    "hidden_act": "quick_gelu",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "projection_dim": 24,
    "vocab_size": len(read_json(DEMO_SOURCE / "tokenizer" / "vocab.json")),
}
CLIP_2 = CLIP | {"architectures": ["CLIPTextModelWithProjection"], "hidden_act": "gelu"}
PNDM = {"_class_name": "PNDMScheduler", "skip_prk_steps": True, "set_alpha_to_one": False}
EULER = {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "leading", "steps_offset": 1}
SD = {"text_encoder": CLIP, "unet": UNET, "vae": VAE, "scheduler": PNDM}
SD_INDEX = {"_class_name": "StableDiffusionPipeline"}
# As in the published encoder, heads share keys and are together wider than the model.
QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 16,
    "hidden_size": 32,
    "intermediate_size": 80,
    "max_position_embeddings": 4096,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vocab_size": QWEN_VOCABULARY_SIZE,
}
Z_IMAGE = {
    "text_encoder": QWEN3,
    "transformer": {
        "_class_name": "ZImageTransformer2DModel",
        "all_patch_size": [4, 2, 2],
        "all_f_patch_size": [1, 1, 2],
        "axes_dims": [8, 12, 12],
        "axes_lens": [1536, 512, 512],
        "cap_feat_dim": 32,
        "dim": 96,
        "in_channels": 16,
        "n_heads": 3,
        "n_kv_heads": 3,
        "n_layers": 2,
        "n_refiner_layers": 1,
    },
    "vae": VAE
    | {
        "block_out_channels": [4, 8, 8, 8],
        "force_upcast": True,
        "latent_channels": 16,
        "norm_num_groups": 2,
        "sample_size": 1024,
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
        "use_post_quant_conv": False,
        "use_quant_conv": False,
    },
}
Z_IMAGE_INDEX = {
    "_class_name": "ZImagePipeline",
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    "text_encoder": ["transformers", "Qwen3Model"],
    "tokenizer": ["transformers", "Qwen2Tokenizer"],
    "transformer": ["diffusers", "ZImageTransformer2DModel"],
    "vae": ["diffusers", "AutoencoderKL"],
}

# name -> (index, configs)
SMALL = {
    "sd15": (SD_INDEX, SD),
    "sd21": (
        SD_INDEX,
        {
            "text_encoder": CLIP | {"hidden_act": "gelu"},
            "unet": UNET
            | {
                "attention_head_dim": [2, 4, 4],
                "use_linear_projection": True,
                "upcast_attention": True,
            },
            "vae": VAE,
            "scheduler": PNDM
            | {
                "_class_name": "DDIMScheduler",
                "prediction_type": "v_prediction",
                "steps_offset": 1,
            },
        },
    ),
    "lcm": (
        {"_class_name": "LatentConsistencyModelPipeline"},
        SD
        | {"unet": UNET | {"time_cond_proj_dim": 16}, "scheduler": {"_class_name": "LCMScheduler"}},
    ),
    # As segmind/tiny-sd: no middle block.
    "distilled": (
        SD_INDEX,
        SD
        | {
            "unet": UNET | {"mid_block_type": None},
            "scheduler": {"_class_name": "DPMSolverMultistepScheduler", "use_karras_sigmas": True},
        },
    ),
    "sdxl": (
        {"_class_name": "StableDiffusionXLPipeline", "force_zeros_for_empty_prompt": True},
        {
            "text_encoder": CLIP,
            "text_encoder_2": CLIP_2,
            "unet": XL_UNET
            | {"cross_attention_dim": 64, "projection_class_embeddings_input_dim": 24 + 6 * 8},
            "vae": XL_VAE,
            "scheduler": EULER,
        },
    ),
    "refiner": (
        {
            "_class_name": "StableDiffusionXLImg2ImgPipeline",
            "force_zeros_for_empty_prompt": False,
            "requires_aesthetics_score": True,
            "text_encoder": [None, None],
            "tokenizer": [None, None],
        },
        {
            "text_encoder_2": CLIP_2,
            "unet": XL_UNET | {"projection_class_embeddings_input_dim": 24 + 5 * 8},
            "vae": XL_VAE,
            "scheduler": EULER,
        },
    ),
    # Wide enough for Winograd's method at both tile sizes, and for CUDA's fused GELU.
    "wide": (
        SD_INDEX,
        SD
        | {
            "unet": UNET
            | {
                "block_out_channels": [320, 256],
                "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
                "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
                "mid_block_type": None,
                "sample_size": 32,
            }
        },
    ),
    "inpaint": (
        {"_class_name": "StableDiffusionInpaintPipeline", "_diffusers_version": "0.6.0"},
        SD | {"unet": UNET | {"in_channels": 9}},
    ),
}
# With the published number of blocks, which the original names count by.
SMALL["deep-sd"] = (
    SD_INDEX,
    SD
    | {
        "vae": VAE | {"layers_per_block": 2},
        "unet": UNET
        | {
            "block_out_channels": [8, 16, 16, 16],
            "down_block_types": [*["CrossAttnDownBlock2D"] * 3, "DownBlock2D"],
            "up_block_types": ["UpBlock2D", *["CrossAttnUpBlock2D"] * 3],
            "layers_per_block": 2,
        },
    },
)
SMALL["deep-sdxl"] = (
    SMALL["sdxl"][0],
    SMALL["sdxl"][1]
    | {
        "vae": XL_VAE | {"layers_per_block": 2},
        "unet": SMALL["sdxl"][1]["unet"]
        | {
            "attention_head_dim": 2,
            "block_out_channels": [8, 16, 16],
            "down_block_types": ["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
            "up_block_types": [*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
            "layers_per_block": 2,
            "transformer_layers_per_block": 1,
        },
    },
)


def random_tensors(config, seed, dtype=torch.float32):
    return dict(random_parameters(config, seed, dtype))


def random_parameters(config, seed, dtype):
    """Every parameter is random, biases and norms too, so that a dropped one shows."""
    with torch.device("meta"):
        if "architectures" in config:
            library_class = getattr(transformers, config["architectures"][0])
            module = library_class(library_class.config_class.from_dict(dict(config)))
        else:
            module = getattr(diffusers, config["_class_name"]).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if values.ndim > 1:
            values /= math.sqrt(values[0].numel())
        else:
            values = values / 10 + name.endswith("weight")
        yield name, values.to(dtype)


def write_shards(folder, config, seed, dtype, shard_bytes):
    """One shard in memory at a time."""
    stem = "model" if "architectures" in config else "diffusion_pytorch_model"
    write_json(folder / "config.json", config)
    shards, tensors = [], {}

    def flush():
        save_file(tensors, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(tensors))
        tensors.clear()

    for name, values in random_parameters(config, seed, dtype):
        if sum(each.nbytes for each in tensors.values()) >= shard_bytes:
            flush()
        tensors[name] = values
    flush()
    files = {}
    for number, names in enumerate(shards):
        file = f"{stem}-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    write_json(folder / f"{stem}.safetensors.index.json", {"metadata": {}, "weight_map": files})


def write_network(folder, config, seed=0, dtype=torch.float32, old_vae_names=False):
    tensors = random_tensors(config, seed, dtype)
    stem = "diffusion_pytorch_model"
    if "architectures" in config:
        stem = "model"
        tensors = {
            name if name.startswith("text_") else f"text_model.{name}": values
            for name, values in tensors.items()
        }
        tensors["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    elif old_vae_names:
        for new, old in OLD_VAE_NAMES.items():
            tensors = {name.replace(f".{new}.", f".{old}."): v for name, v in tensors.items()}
    write_json(folder / "config.json", config)
    variant = ".fp16" if dtype == torch.float16 else ""
    save_file(tensors, folder / f"{stem}{variant}.safetensors", {"format": "pt"})
    return folder


def write_small(name, folder):
    if name == "z-image":
        write_z_image(folder)
        return
    index, configs = SMALL[name]
    index = dict(index)
    for seed, (part, config) in enumerate(configs.items(), start=10 * list(SMALL).index(name)):
        if part == "scheduler":
            write_json(folder / part / "scheduler_config.json", BETAS | config)
        else:
            write_network(
                folder / part, config, seed, old_vae_names=name == "sd15" and part == "vae"
            )
        if part.startswith("text_encoder"):
            tokenizer = folder / part.replace("text_encoder", "tokenizer")
            write_clip_tokenizer(tokenizer, is_open_clip=config["hidden_act"] == "gelu")
            index[part] = ["transformers", config["architectures"][0]]
            index[tokenizer.name] = ["transformers", "CLIPTokenizer"]
        else:
            index[part] = ["diffusers", config["_class_name"]]
    write_json(folder / "model_index.json", index)
    if name != "lcm":
        write_json(folder / "model_notes.json", {"steps": 4})


def copy_configs(configs, folder):
    shutil.copytree(configs, folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)


def write_z_image(folder, configs=Z_IMAGE):
    """Like the published one, it has shards, and only its transformer is in fp32."""
    write_json(folder / "model_index.json", Z_IMAGE_INDEX)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.save_config(folder / "scheduler")
    write_qwen_tokenizer(folder / "tokenizer")
    write_shards(folder / "text_encoder", configs["text_encoder"], 0, torch.bfloat16, 6e4)
    write_shards(folder / "transformer", configs["transformer"], 1, torch.float32, 2e6)
    write_network(folder / "vae", configs["vae"], 2, torch.bfloat16)
    return folder


def write_full_size(configs, folder):
    """SD 1.5 is in fp32. SDXL is in fp16 and Z-Image in bf16, which halves the disk they take."""
    copy_configs(configs, folder)
    if (configs / "transformer").is_dir():
        for seed, part in enumerate(("text_encoder", "transformer")):
            config = read_json(folder / part / "config.json")
            write_shards(folder / part, config, seed, torch.bfloat16, 2e9)
        write_network(folder / "vae", read_json(folder / "vae" / "config.json"), 2, torch.bfloat16)
        return
    dtype = torch.float16 if "xl" in configs.name else torch.float32
    for seed, part in enumerate(("text_encoder", "text_encoder_2", "unet", "vae")):
        if (folder / part).is_dir():
            old_names = part == "vae" and configs.name == "sd15"
            config = read_json(folder / part / "config.json")
            write_network(folder / part, config, seed, dtype, old_names)


def edit_tensors(folder, edit):
    shards = {path: load_file(path) for path in folder.glob("*.safetensors")}
    tensors = {name: v.float().clone() for shard in shards.values() for name, v in shard.items()}
    edit(tensors)
    elsewhere = {path: shards[path].keys() for path in list(shards)[1:]}
    first = tensors.keys() - {name for names in elsewhere.values() for name in names}
    for path in shards:
        path.unlink()
        save_file({n: tensors[n] for n in elsewhere.get(path, first)}, path, {"format": "pt"})


if __name__ == "__main__":
    write_full_size(*map(Path, sys.argv[1:]))
