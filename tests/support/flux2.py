"""A small FLUX.2-klein, and how diffusers draws a request with it."""

import functools
import re
import shutil

from PIL import Image

from tests.support import checkpoints, oracle
from tests.support.checkpoints import copy_configs, edit_tensors, write_z_image
from tests.support.configs import QWEN3, VAE
from tests.support.paths import read_json
from tests.support.vocabularies import TURN_START_ID

INDEX = {"_class_name": "Flux2KleinPipeline", "is_distilled": True}
CONFIGS = {
    # It needs the layers that are read, and one more.
    "text_encoder": QWEN3
    | {"num_hidden_layers": 28, "num_attention_heads": 2, "num_key_value_heads": 1},
    "transformer": {
        "_class_name": "Flux2Transformer2DModel",
        "attention_head_dim": 32,
        "axes_dims_rope": [8, 8, 8, 8],
        "guidance_embeds": False,
        "in_channels": 32,
        "joint_attention_dim": 96,
        "num_attention_heads": 3,
        "num_layers": 2,
        "num_single_layers": 2,
    },
    "vae": VAE
    | {
        "_class_name": "AutoencoderKLFlux2",
        "block_out_channels": [4, 8, 8, 8],
        "force_upcast": True,
        "latent_channels": 8,
        "norm_num_groups": 2,
        "sample_size": 1024,
    },
    "scheduler": {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "shift": 3.0,
        "use_dynamic_shifting": True,
    },
}
_SIZE_KEYS = r"dim|heads|layers|channels|groups|(hidden|intermediate)_size"

load = oracle.load
cached = functools.cache(load)


def write(folder):
    return write_z_image(folder, CONFIGS, INDEX)


def write_base(folder):
    return write_z_image(folder, CONFIGS, {"_class_name": INDEX["_class_name"]})


def copy_tokenizer(model_configs, folder):
    copy_configs(model_configs / "flux2-klein" / "tokenizer", folder)
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(model_configs / "z-image-turbo" / "tokenizer" / name, folder / name)


def write_published(model_configs, folder):
    """The published index, scheduler, tokenizer and configs, with small networks."""
    published = model_configs / "flux2-klein"
    configs = {
        part: read_json(published / part / "config.json")
        | {key: value for key, value in CONFIGS[part].items() if re.search(_SIZE_KEYS, key)}
        for part in ("text_encoder", "transformer", "vae")
    }
    configs["text_encoder"]["num_hidden_layers"] = len(configs["text_encoder"]["layer_types"])
    write_z_image(folder, CONFIGS | configs, INDEX)
    shutil.rmtree(folder / "tokenizer")
    copy_tokenizer(model_configs, folder / "tokenizer")
    for name in ("model_index.json", "scheduler/scheduler_config.json"):
        shutil.copyfile(published / name, folder / name)
    return folder


def write_full_size(model_configs, folder):
    """The 4B model with random weights, which take 16 GB."""
    checkpoints.write_full_size(model_configs / "flux2-klein", folder)
    return folder


def call(pipeline, request):
    """diffusers' keywords for a request."""
    keywords = oracle.arguments(request)
    if (negative := keywords.pop("negative_prompt")) is not None:
        keywords["negative_prompt_embeds"] = pipeline.encode_prompt(negative)[0]
    if request.reference:
        given = request.reference
        keywords["image"] = [e if isinstance(e, Image.Image) else Image.open(e) for e in given]
    return keywords


def static_call(sequence_length):
    """What else diffusers must be told, to draw as a static export does."""
    return {"max_sequence_length": sequence_length}


def inflate(folder):
    """Give it values beyond fp16's range, and outliers that the next weights cancel."""

    def transformer(tensors):
        for name, values in tensors.items():
            if name.endswith(("to_v.weight", "add_v_proj.weight")):
                values *= 2**18
            elif name.endswith(("to_out.0.weight", "to_add_out.weight")):
                values /= 2**18
            elif name.endswith("linear_in.weight"):
                values[len(values) // 2 :: 40] *= 1000
                tensors[name.replace("linear_in", "linear_out")][:, ::40] /= 1000
        tensors["context_embedder.weight"][:2] *= 2**17  # the prompt's stream overflows

    def encoder(tensors):
        tensors["model.embed_tokens.weight"][TURN_START_ID, :2] *= 1e5
        tensors["model.layers.0.mlp.up_proj.weight"][::30] *= 2**17
        tensors["model.layers.0.mlp.down_proj.weight"][:, ::30] /= 2**17

    edit_tensors(folder / "transformer", transformer)
    edit_tensors(folder / "text_encoder", encoder)
