"""Small upscalers with random weights, as files like the published ones, and plain torch for them.

The plain versions work on a dictionary of tensors, and share nothing with the package.
"""

import re

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import conv2d, interpolate, leaky_relu, pixel_shuffle, prelu


def _random_layers(shapes, seed):
    """`shapes` has each convolution's outputs, inputs and gain."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs, gain) in shapes.items():
        kernel = torch.randn(outputs, inputs, 3, 3, generator=generator)
        weights[f"{name}.weight"] = kernel * gain / (9 * inputs) ** 0.5
        weights[f"{name}.bias"] = torch.randn(outputs, generator=generator) * 0.05
    return weights


def esrgan(blocks=2, doublings=2, unshuffle=1, features=16, growth=8, colours=3, seed=0):
    """Return an RRDBNet's tensors under Real-ESRGAN's names. Few of its results are clipped."""
    shapes = {"conv_first": (features, colours * unshuffle**2, 1)}
    for block in range(blocks):
        for dense in range(3):
            for n in range(5):
                sizes = (features if n == 4 else growth, features + n * growth, 1)
                shapes[f"body.{block}.rdb{dense + 1}.conv{n + 1}"] = sizes
    shapes["conv_body"] = (features, features, 1.2**-blocks)
    for name in (*(f"conv_up{n + 1}" for n in range(doublings)), "conv_hr"):
        shapes[name] = (features, features, 1.3)
    weights = _random_layers(shapes | {"conv_last": (colours, features, 0.2)}, seed)
    weights["conv_last.bias"] += 0.5
    return weights


def compact(blocks=3, scale=4, features=16, colours=3, seed=0):
    shapes = {
        f"body.{2 * n}": (features, features if n else colours, 1.3) for n in range(blocks + 1)
    }
    shapes[f"body.{2 * blocks + 2}"] = (colours * scale**2, features, 0.1)
    slopes = torch.rand(blocks + 1, features, generator=torch.Generator().manual_seed(seed)) / 2
    activations = {f"body.{2 * n + 1}.weight": each.clone() for n, each in enumerate(slopes)}
    return _random_layers(shapes, seed) | activations


def _layers(weights, pattern):
    return [name for name in weights if re.fullmatch(rf"{pattern}\.weight", name)]


def with_trunk_names(weights):
    """As ESRGAN's later files, BSRGAN's and RealSR's have them."""
    renamed = {}
    for name, tensor in weights.items():
        for old, new in (("conv_body", "trunk_conv"), ("body", "RRDB_trunk"), ("rdb", "RDB")):
            name = name.replace(old, new)
        renamed[name.replace("conv_up", "upconv").replace("conv_hr", "HRconv")] = tensor
    return renamed


def with_old_names(weights):
    """As 4x-UltraSharp and most community files have them."""
    blocks = len(_layers(weights, r"body\.\d+\.rdb1\.conv1"))
    sequence = ["conv_first", "trunk"]
    for name in _layers(weights, r"conv_up\d"):
        sequence += ["resize", name.removesuffix(".weight"), "activation"]
    sequence += ["conv_hr", "activation", "conv_last"]
    renamed = {}
    for name, tensor in weights.items():
        layer, *inner, kind = name.split(".")
        if layer == "body":
            place = f"1.sub.{inner[0]}.{inner[1].upper()}.{inner[2]}.0"
        else:
            place = f"1.sub.{blocks}" if layer == "conv_body" else sequence.index(layer)
        renamed[f"model.{place}.{kind}"] = tensor
    return renamed


def save(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path, **options)
    return path


def load(path, dtype):
    return {name: tensor.to(getattr(torch, dtype)) for name, tensor in torch.load(path).items()}


def write(folder):
    """A Real-ESRGAN that enlarges by four, from `esrgan()`."""
    return save(folder / "small-x4.pth", {"params_ema": esrgan()})


def write_x2(folder):
    """A Real-ESRGAN that enlarges by two, from `esrgan(unshuffle=2)`."""
    return save(folder / "small-x2.pth", {"params_ema": esrgan(unshuffle=2)})


def write_compact(folder):
    """A compact one that enlarges by four, from `compact()`. It keeps its image recognisable."""
    return save(folder / "compact-x4.pth", {"params": compact()})


def run(weights, x, factor=2):
    """Run either architecture on [batch, 3, height, width]. `factor` is an ESRGAN upsampler's."""

    def conv(name, x):
        return conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], padding=1)

    if "conv_first.weight" not in weights:
        y, last = x, len(_layers(weights, r"body\.\d+")) - 1
        for n in range(0, last, 2):
            y = prelu(conv(f"body.{n}", y), weights[f"body.{n + 1}.weight"])
        y = conv(f"body.{last}", y)
        scale = round((y.shape[1] / 3) ** 0.5)
        return pixel_shuffle(y, scale) + interpolate(x, scale_factor=scale, mode="nearest")

    def dense(name, x):
        maps = [x]
        for n in range(1, 5):
            maps.append(leaky_relu(conv(f"{name}.conv{n}", torch.cat(maps, 1)), 0.2))
        return conv(f"{name}.conv5", torch.cat(maps, 1)) * 0.2 + x

    (batch, _, height, width), f = x.shape, _unshuffle(weights)
    x = x.reshape(batch, 3, height // f, f, width // f, f).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    x = first = conv("conv_first", x)
    for n in range(len(_layers(weights, r"body\.\d+\.rdb1\.conv1"))):
        x = dense(f"body.{n}.rdb3", dense(f"body.{n}.rdb2", dense(f"body.{n}.rdb1", x))) * 0.2 + x
    x = first + conv("conv_body", x)
    for n in range(len(_layers(weights, r"conv_up\d"))):
        x = interpolate(x, scale_factor=factor, mode="nearest")
        x = leaky_relu(conv(f"conv_up{n + 1}", x), 0.2)
    return conv("conv_last", leaky_relu(conv("conv_hr", x), 0.2))


def _unshuffle(weights):
    first = weights.get("conv_first.weight")
    return 1 if first is None else round((first.shape[1] / 3) ** 0.5)


def upscale(weights, image, upsampler=2):
    """Enlarge an RGB image whole, as Real-ESRGAN's script does."""
    factor = _unshuffle(weights)
    x = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255
    x = torch.nn.functional.pad(x, (0, -image.width % factor, 0, -image.height % factor), "reflect")
    with torch.no_grad():
        y = run(weights, x.to(next(iter(weights.values())).dtype), upsampler).float()
    scale = y.shape[-1] // x.shape[-1]
    y = y[0, :, : image.height * scale, : image.width * scale].clamp(0, 1)
    return Image.fromarray((y * 255).round().byte().permute(1, 2, 0).numpy())
