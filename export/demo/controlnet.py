"""Train an edge ControlNet for the demo, in about 20 minutes on one core.

python export/demo/controlnet.py models/demo-source models/demo-canny-source

The demo knows each subject in one shape. So that the edges decide the shape and the prompt the
colours, most training pictures are one emoji in the colours of another.
"""

import random
import sys
from pathlib import Path
from typing import Any

import cv2
import emoji
import numpy as np
import torch
from diffusers import ControlNetModel, StableDiffusionPipeline
from muon import Optimiser
from PIL import Image
from train import as_batch, denoising_loss, encode, logged

STEPS, BATCH, PICTURES = 3000, 16, 6000
# Animals, food, vehicles and objects, most of which the demo has never seen.
OTHER_SHAPES = [chr(code) for code in (*range(0x1F340, 0x1F390), *range(0x1F400, 0x1F43D))]


def cut_out(symbol: str) -> Image.Image:
    """Return an emoji in RGBA, as its pictures on white and on black imply."""
    white, black = (np.asarray(emoji.render(symbol, (n, n, n)), float) for n in (255, 0))
    alpha = 1 - (white - black).mean(2, keepdims=True) / 255
    pixels = np.concatenate([black / alpha.clip(0.01), alpha * 255], 2)
    return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))


def recoloured(shape: Image.Image, palette: Image.Image) -> Image.Image:
    """Give each pixel the palette's colour that has the same rank in brightness."""

    def sorted_colours(image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image)
        colours = pixels[pixels[..., 3] > 200][:, :3].astype(float)
        return colours[np.argsort(colours.sum(1))]

    pixels = np.array(shape)
    bands = [np.median(band, 0) for band in np.array_split(sorted_colours(palette), 24)]
    levels = [band.sum(1).mean() for band in np.array_split(sorted_colours(shape), 24)]
    brightness = pixels[..., :3].sum(2)
    for channel in range(3):
        pixels[..., channel] = np.interp(brightness, levels, np.array(bands)[:, channel])
    return Image.fromarray(pixels)


def example(cut_outs: dict[str, Image.Image], rng: random.Random) -> tuple[Any, ...]:
    """Return a picture, its edges, its subject and its background."""
    subject, background = rng.choice(emoji.EMOJI), rng.choice(list(emoji.BACKGROUNDS))
    shape = rng.choice(rng.choices((subject, emoji.EMOJI, OTHER_SHAPES), (2, 6, 2))[0])
    layers = [cut_outs[shape]] * 2
    if shape != subject:
        layers[0] = recoloured(cut_outs[shape], cut_outs[subject])
    if rng.random() < 0.5:
        angle, shift = rng.uniform(-25, 25), (rng.randint(-8, 8), rng.randint(-8, 8))
        layers = [each.rotate(angle, Image.Resampling.BICUBIC, translate=shift) for each in layers]
        if rng.random() < 0.5:
            layers = [each.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for each in layers]
    colours = emoji.BACKGROUNDS[background], rng.choice(list(emoji.BACKGROUNDS.values()))
    picture, original = (
        Image.alpha_composite(Image.new("RGBA", layer.size, colour), layer).convert("RGB")
        for layer, colour in zip(layers, colours, strict=True)
    )
    return picture, cv2.Canny(np.asarray(original), 100, 200), subject, background


def untrained(pipe: StableDiffusionPipeline) -> ControlNetModel:
    """Copy the UNet's first half. One plain block in the middle keeps it under 3 MB in fp32."""
    shared = ["block_out_channels", "down_block_types", "layers_per_block", "norm_num_groups"]
    shared += ["cross_attention_dim", "attention_head_dim"]
    controlnet = ControlNetModel(
        **{name: pipe.unet.config[name] for name in shared},
        mid_block_type="UNetMidBlock2D",
        conditioning_embedding_out_channels=(8, 16, 24, 32),
    )
    controlnet.load_state_dict(pipe.unet.state_dict(), strict=False)
    return controlnet.to(memory_format=torch.channels_last)


def main(source: Path, output: Path) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    pipe = StableDiffusionPipeline.from_pretrained(source, dtype=torch.float32)
    cut_outs = {symbol: cut_out(symbol) for symbol in (*emoji.EMOJI, *OTHER_SHAPES)}
    examples = (example(cut_outs, rng) for _ in range(PICTURES))
    pictures, edges, subjects, backgrounds = zip(*examples, strict=True)
    pipe.vae.to(memory_format=torch.channels_last)
    latents = encode(pipe.vae, as_batch(list(pictures))) * pipe.vae.config.scaling_factor
    controlnet = untrained(pipe)
    pipe.text_encoder.requires_grad_(False)
    pipe.unet.requires_grad_(False).to(memory_format=torch.channels_last)
    optimiser = Optimiser(controlnet.named_parameters(), STEPS, rate=0.008)
    losses: list[float] = []
    for _ in logged("controlnet", STEPS, losses):
        rows = rng.sample(range(PICTURES), BATCH)
        hints = torch.from_numpy(np.array([edges[row] for row in rows]))[:, None] / 255

        def controlled(*inputs: torch.Tensor, hints: torch.Tensor = hints) -> object:
            down, middle = controlnet(*inputs, hints.expand(-1, 3, -1, -1), return_dict=False)
            residuals = {"down_block_additional_residuals": down}
            return pipe.unet(*inputs, **residuals, mid_block_additional_residual=middle)

        captions = [emoji.caption(subjects[n], backgrounds[n], rng) for n in rows]
        captions = [text * (rng.random() > 0.1) for text in captions]
        networks = (pipe.tokenizer, pipe.text_encoder, controlled, pipe.scheduler)
        loss = denoising_loss(*networks, latents[rows], captions)
        optimiser.descend(loss)
        losses.append(loss.item())
    controlnet.to(torch.float16, memory_format=torch.contiguous_format).save_pretrained(output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
