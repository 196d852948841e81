"""Train a LoRA that puts the demo's subjects on a sunset, in about two minutes on two cores.

python export/demo/lora.py models/demo-source samples/inputs/sunset.safetensors
"""

import random
import sys
from pathlib import Path

import emoji
import numpy as np
import peft
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image
from safetensors.torch import save_file
from train import as_batch, denoising_loss, encode, logged

STEPS, RANK = 600, 8
SKY, HORIZON = (120, 70, 170), (255, 160, 60)


def on_sunset(symbol: str) -> Image.Image:
    """What shows through an emoji is told from its pictures on white and on black."""
    white, black = (np.asarray(emoji.render(symbol, (n, n, n)), float) for n in (255, 0))
    sunset = np.linspace(SKY, HORIZON, emoji.SIDE)[:, None]
    return Image.fromarray((black + (white - black) / 255 * sunset).clip(0, 255).astype(np.uint8))


def main(source: Path, output: Path) -> None:
    torch.manual_seed(0)
    rng, pipe = (
        random.Random(0),
        StableDiffusionPipeline.from_pretrained(source, dtype=torch.float32),
    )
    pictures = as_batch(list(map(on_sunset, emoji.EMOJI)))
    latents = encode(pipe.vae, pictures) * pipe.vae.config.scaling_factor
    pipe.text_encoder.requires_grad_(False)
    layers = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2", "conv_in", "conv_out"]
    pipe.unet.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers))
    optimiser = torch.optim.AdamW([p for p in pipe.unet.parameters() if p.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=STEPS)
    losses: list[float] = []
    for _ in logged("lora", STEPS, losses):
        rows = rng.sample(range(len(latents)), 12)
        captions = [
            emoji.caption(emoji.EMOJI[n], "white", rng) * (rng.random() > 0.1) for n in rows
        ]
        networks = (pipe.tokenizer, pipe.text_encoder, pipe.unet, pipe.scheduler)
        loss = denoising_loss(*networks, latents[rows], captions)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss.item())
    factors = peft.get_peft_model_state_dict(pipe.unet).items()
    output.parent.mkdir(parents=True, exist_ok=True)
    save_file({f"unet.{name}": values.half().contiguous() for name, values in factors}, output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
