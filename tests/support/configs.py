"""Made-up configs for each family, and the folders without weights that hold them."""

import json

import diffusers

from tests.support.paths import DEMO_SOURCE, read_json, write_json
from tests.support.vocabularies import (
    QWEN_VOCABULARY_SIZE,
    write_clip_tokenizer,
    write_qwen_tokenizer,
)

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
# Published configs keep keys of the classes that they were converted from.
SD_SCHEDULE = BETAS | {
    "clip_sample": False,
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "steps_offset": 1,
}
PNDM = SD_SCHEDULE | {"_class_name": "PNDMScheduler"}
EULER = SD_SCHEDULE | {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "leading"}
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
    "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0},
}
Z_IMAGE_INDEX = {"_class_name": "ZImagePipeline"}

_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "patch_size": 14,
}
_TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
# As transformers 4.22 wrote them: each half twice, and sizes as plain numbers.
CHECKER = {
    "architectures": ["StableDiffusionSafetyChecker"],
    "model_type": "clip",
    "projection_dim": 24,
    "text_config": _TEXT | {"model_type": "clip_text_model", "eos_token_id": 2},
    "text_config_dict": _TEXT,
    "torch_dtype": "float32",
    "transformers_version": None,
    "vision_config": _VISION
    | {"model_type": "clip_vision_model", "hidden_act": "quick_gelu", "image_size": 224},
    "vision_config_dict": _VISION,
}
FEATURE_EXTRACTOR = {
    "crop_size": 224,
    "do_center_crop": True,
    "do_convert_rgb": True,
    "do_normalize": True,
    "do_resize": True,
    "feature_extractor_type": "CLIPFeatureExtractor",
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 3,
    "size": 224,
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
            "scheduler": SD_SCHEDULE
            | {"_class_name": "DDIMScheduler", "prediction_type": "v_prediction"},
        },
    ),
    "lcm": (
        {"_class_name": "LatentConsistencyModelPipeline"},
        SD
        | {
            "unet": UNET | {"time_cond_proj_dim": 16},
            "scheduler": BETAS | {"_class_name": "LCMScheduler"},
        },
    ),
    # As segmind/tiny-sd: no middle block.
    "distilled": (
        SD_INDEX,
        SD
        | {
            "unet": UNET | {"mid_block_type": None},
            "scheduler": SD_SCHEDULE
            | {"_class_name": "DPMSolverMultistepScheduler", "use_karras_sigmas": True},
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
SMALL["z-image"] = (Z_IMAGE_INDEX, Z_IMAGE)

# As large as the published models, for tests that read no weights. What isn't stated here is the
# default of diffusers' class.
FULL_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "norm_num_groups": 32,
}
FULL_SIZE = {
    "sd15": (
        SD_INDEX,
        {
            "text_encoder": CLIP
            | {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12},
            "unet": {
                "_class_name": UNET["_class_name"],
                "cross_attention_dim": 768,
                "sample_size": 64,
            },
            "vae": VAE | FULL_VAE,
            "scheduler": PNDM,
        },
    ),
    "sd21": (
        SD_INDEX,
        {
            "text_encoder": SMALL["sd21"][1]["text_encoder"]
            | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23},
            "unet": {
                "_class_name": UNET["_class_name"],
                "attention_head_dim": [5, 10, 20, 20],
                "cross_attention_dim": 1024,
                "sample_size": 96,
                "use_linear_projection": True,
            },
            "vae": VAE | FULL_VAE,
            "scheduler": SMALL["sd21"][1]["scheduler"],
        },
    ),
    "z-image": (
        Z_IMAGE_INDEX,
        Z_IMAGE
        | {
            "text_encoder": QWEN3
            | {
                "head_dim": 128,
                "hidden_size": 2560,
                "intermediate_size": 9728,
                "num_attention_heads": 32,
                "num_hidden_layers": 36,
                "num_key_value_heads": 8,
                "vocab_size": 151936,
            },
            "transformer": {"_class_name": "ZImageTransformer2DModel"},
            "vae": Z_IMAGE["vae"] | FULL_VAE,
        },
    ),
}


def whole_scheduler(config):
    """Return the config with all the keys that its class saves."""
    scheduler = getattr(diffusers, config["_class_name"]).from_config(config)
    return json.loads(scheduler.to_json_string()) | config


def write_configs(folder, index, configs):
    """Write all of a checkpoint but its weights."""
    listed = {}
    for part, config in configs.items():
        if part == "scheduler":
            write_json(folder / part / "scheduler_config.json", whole_scheduler(config))
        else:
            write_json(folder / part / "config.json", config)
        if "architectures" not in config:
            listed[part] = ["diffusers", config["_class_name"]]
            continue
        tokenizer = folder / part.replace("text_encoder", "tokenizer")
        if config["model_type"] == "qwen3":
            write_qwen_tokenizer(tokenizer)
            classes = "Qwen3Model", "Qwen2Tokenizer"
        else:
            write_clip_tokenizer(tokenizer, is_open_clip=config["hidden_act"] == "gelu")
            classes = config["architectures"][0], "CLIPTokenizer"
        listed[part], listed[tokenizer.name] = (["transformers", name] for name in classes)
    write_json(folder / "model_index.json", index | listed)
    return folder
