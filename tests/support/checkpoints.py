"""Checkpoints with random weights, keyed and laid out as the published ones are.

For a full-size one: python -m tests.support.checkpoints CONFIG_FOLDER OUTPUT_FOLDER
"""

import math
import re
import shutil
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file, save_file

from tests.support.configs import (
    CHECKER,
    FEATURE_EXTRACTOR,
    SMALL,
    Z_IMAGE,
    Z_IMAGE_INDEX,
    write_configs,
)
from tests.support.paths import edit_json, read_json, write_json

OLD_VAE_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def random_tensors(config, seed, dtype=torch.float32):
    return dict(random_parameters(config, seed, dtype))


def parameters_of(config):
    """Return a network's parameters by name. They have shapes, and no values."""
    with torch.device("meta"):
        if "architectures" in config:
            (name,) = config["architectures"]
            is_checker = name.endswith("SafetyChecker")
            library_class = (
                StableDiffusionSafetyChecker if is_checker else getattr(transformers, name)
            )
            module = library_class(library_class.config_class.from_dict(dict(config)))
        else:
            module = getattr(diffusers, config["_class_name"]).from_config(config)
    statistics = {name: each for name, each in module.named_buffers() if ".running_" in name}
    return dict(module.named_parameters()) | statistics


def random_parameters(config, seed, dtype):
    """Every parameter is random, biases and norms too, so that a dropped one shows."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in parameters_of(config).items():
        values = torch.randn(parameter.shape, generator=generator)
        if values.ndim > 1:
            values /= math.sqrt(values[0].numel())
        elif ".running_" in name:  # far enough from 0 and 1, and near enough to epsilon, to show
            values = (values * 2 - 3).exp() if name.endswith("var") else values / 2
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
    if "bn.running_var" in tensors:
        tensors["bn.num_batches_tracked"] = torch.tensor(400_000)
    write_json(folder / "config.json", config)
    variant = ".fp16" if dtype == torch.float16 else ""
    save_file(tensors, folder / f"{stem}{variant}.safetensors", {"format": "pt"})
    return folder


def checker_tensors(config=CHECKER, seed=0):
    """Under the published names. Its thresholds are too high for any image to be flagged."""
    tensors = {
        re.sub(r"^(vision_model\.)+", "vision_model.vision_model.", name): values
        for name, values in random_tensors(config, seed).items()
    }
    for concepts in ("concept", "special_care"):
        tensors[f"{concepts}_embeds_weights"] += 2
    embeddings = "vision_model.vision_model.embeddings"
    positions = len(tensors[f"{embeddings}.position_embedding.weight"])
    return tensors | {f"{embeddings}.position_ids": torch.arange(positions)[None]}


def add_checker(folder, tensors, config=CHECKER):
    """Give a checkpoint a safety checker, as SD 1.5 has it."""
    write_json(folder / "safety_checker" / "config.json", config)
    save_file(tensors, folder / "safety_checker" / "model.safetensors", {"format": "pt"})
    write_json(folder / "feature_extractor" / "preprocessor_config.json", FEATURE_EXTRACTOR)
    edit_json(
        folder / "model_index.json",
        safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"],
        feature_extractor=["transformers", "CLIPImageProcessor"],
    )
    return folder


def write_lone_checker(folder, tensors):
    """A checker that is a repository of its own, with only a pickle."""
    write_json(folder / "config.json", CHECKER | {"architectures": ["SafetyChecker"]})
    write_json(folder / "preprocessor_config.json", FEATURE_EXTRACTOR)
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder


def write_small(name, folder):
    if name == "z-image":
        return write_z_image(folder)
    index, configs = SMALL[name]
    write_configs(folder, index, configs)
    for seed, (part, config) in enumerate(configs.items(), start=10 * list(SMALL).index(name)):
        if part != "scheduler":
            old_names = name == "sd15" and part == "vae"
            write_network(folder / part, config, seed, old_vae_names=old_names)
    if name != "lcm":
        write_json(folder / "model_notes.json", {"steps": 4})
    return folder


def copy_configs(configs, folder):
    shutil.copytree(configs, folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)


def write_z_image(folder, configs=Z_IMAGE, index=Z_IMAGE_INDEX):
    """Like the published one, it has shards, and only its transformer is in fp32."""
    write_configs(folder, index, configs)
    write_shards(folder / "text_encoder", configs["text_encoder"], 0, torch.bfloat16, 6e4)
    write_shards(folder / "transformer", configs["transformer"], 1, torch.float32, 2e6)
    write_network(folder / "vae", configs["vae"], 2, torch.bfloat16)
    return folder


def write_full_size(configs, folder):
    """SD 1.5 is in fp32. SDXL is in fp16 and Z-Image in bf16, which halves the disk they take."""
    if (configs / "config.json").is_file():  # one network, such as TAESD
        write_network(folder, read_json(configs / "config.json"))
        return
    copy_configs(configs, folder)
    if configs.name == "flux2-klein":  # whose vocabulary is Z-Image's
        for name in ("vocab.json", "merges.txt"):
            shutil.copyfile(
                configs.parent / "z-image-turbo/tokenizer" / name, folder / "tokenizer" / name
            )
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
