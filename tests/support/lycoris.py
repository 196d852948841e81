"""Adapters in every form that LyCORIS and its relatives save, and the weights that they mean.

The formulas are those of the papers, in torch, on a stock pipeline's own weights.
"""

import itertools
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from ortdiffusion.manifest import Manifest
from ortdiffusion.onnxgraph.layouts import StoredWeights
from tests.support import oracle
from tests.support.measures import relative_error

PREFIXES = {"unet": "lora_unet", "transformer": "lora_unet"}
PREFIXES |= {"text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
ALPHA = 1.5


def noise(*shape):
    return torch.randn(shape)


def tucker(core, up, down):
    return torch.einsum("ij...,ip,jr->pr...", core, up, down)


def lora(outputs, inputs, kernel, rank=3):
    down, up = noise(rank, inputs, *kernel), noise(outputs, rank, *[1] * len(kernel))
    change = up.flatten(1) @ down.flatten(1) * ALPHA / rank
    return {"lora_up.weight": up, "lora_down.weight": down}, change


def lora_mid(outputs, inputs, kernel, rank=3):
    if not kernel:
        return lora(outputs, inputs, kernel)
    up, down, mid = noise(outputs, rank), noise(rank, inputs), noise(rank, rank, *kernel)
    tensors = {"lora_up.weight": up[..., None, None], "lora_down.weight": down[..., None, None]}
    return tensors | {"lora_mid.weight": mid}, tucker(mid, up.T, down) * ALPHA / rank


def factored(kind, side, outputs, inputs, kernel, rank, has_core):
    a, b = f"{kind}_w{side}_a", f"{kind}_w{side}_b"
    if has_core and kernel:
        up, down, core = noise(rank, outputs), noise(rank, inputs), noise(rank, rank, *kernel)
        return {a: up, b: down, f"{kind}_t{side}": core}, tucker(core, up, down)
    up, down = noise(outputs, rank), noise(rank, inputs, *kernel).flatten(1)
    return {a: up, b: down}, (up @ down).reshape(outputs, inputs, *kernel)


def loha(outputs, inputs, kernel, rank=2, has_core=False):
    (one, first), (two, second) = (
        factored("hada", side, outputs, inputs, kernel, rank, has_core) for side in "12"
    )
    return one | two, first * second * ALPHA / rank


def lokr(outputs, inputs, kernel, factors="", has_core=False, rank=2):
    blocks, groups = (max(n for n in (1, 2, 4) if size % n == 0) for size in (outputs, inputs))
    sizes = {"1": (blocks, groups, ()), "2": (outputs // blocks, inputs // groups, kernel)}
    tensors, sides = {}, []
    for side, (rows, columns, own_kernel) in sizes.items():
        if side in factors:
            own, values = factored("lokr", side, rows, columns, own_kernel, rank, has_core)
        else:
            own = {f"lokr_w{side}": (values := noise(rows, columns, *own_kernel))}
        tensors |= own
        sides.append(values)
    change = torch.kron(sides[0].reshape(blocks, groups, *[1] * len(kernel)), sides[1].contiguous())
    return tensors, change * (ALPHA / rank if factors else 1)


def full(outputs, inputs, kernel):
    return {"diff": (change := noise(outputs, inputs, *kernel))}, change.clone()


FORMS = [
    lora,
    lora_mid,
    loha,
    lambda *shape: loha(*shape, rank=12),
    lambda *shape: loha(*shape, has_core=True),
    lokr,
    lambda *shape: lokr(*shape, "2"),
    lambda *shape: lokr(*shape, "1"),
    lambda *shape: lokr(*shape, "12", has_core=True),
    full,
]


def lengths(weight, axis):
    others = [each for each in range(weight.ndim) if each != axis]
    return torch.linalg.vector_norm(weight, dim=others, keepdim=True)


def layer_tensors(weight, form, dora_axis=None):
    """A layer's tensors, and what they add to its weight: about a tenth of its size."""
    tensors, change = form(*weight.shape[:2], weight.shape[2:])
    gain = weight.std() / change.std() / 10
    next(iter(tensors.values())).mul_(gain)  # each formula is linear in each tensor
    change = change.reshape(weight.shape) * gain
    if dora_axis is not None:
        own = lengths(weight, dora_axis)
        tensors["dora_scale"] = own * (1 + noise(*own.shape) / 20)
        change = (weight + change) * tensors["dora_scale"] / lengths(weight + change, dora_axis)
        change -= weight
    return tensors | ({} if form is full else {"alpha": torch.tensor(ALPHA)}), change


def write_mixed(path, pipeline, seed=0, pattern="."):
    """Change every layer, bias and norm, each layer in the next form. Return the changes."""
    torch.manual_seed(seed)
    # Ten forms and three axes make every pairing, and another seed pairs them with other layers.
    turns = itertools.islice(zip(itertools.cycle(FORMS), itertools.cycle([0, 1, None])), seed, None)
    tensors, changes = {}, {}
    for part, prefix in PREFIXES.items():
        network = getattr(pipeline, part, None)
        for layer, module in network.named_modules() if network is not None else ():
            weight, bias = (getattr(module, name, None) for name in ("weight", "bias"))
            is_table = re.search("token_embedding|embed_tokens", layer)
            if weight is None or is_table or not re.search(pattern, f"{part}.{layer}"):
                continue
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                own, change = layer_tensors(weight.data, *next(turns))
                bias_key = "diff_b"
            else:
                weight_key, bias_key = ("w_norm", "b_norm") if seed % 2 else ("diff", "diff_b")
                own = {weight_key: (change := noise(*weight.shape) * weight.data.abs().mean() / 20)}
            changes[part, f"{layer}.weight"] = change
            if bias is not None:
                own[bias_key] = changes[part, f"{layer}.bias"] = noise(len(bias)) / 50
            name = f"{prefix}_{layer.replace('.', '_')}"
            tensors |= {f"{name}.{key}": values.contiguous() for key, values in own.items()}
    save_file(tensors, Path(path))
    return changes


def write_two(pipeline, pattern="."):
    """Write two files and add them to the pipeline's weights. Return them with their scales."""
    loras = [("first.safetensors", 0.7), ("second.safetensors", -0.4)]
    every = [write_mixed(path, pipeline, seed, pattern) for seed, (path, _) in enumerate(loras)]
    for changes, (_, scale) in zip(every, loras, strict=True):
        add_changes(pipeline, changes, scale)
    return loras


def add_changes(pipeline, changes, scale=1.0):
    for (part, name), change in changes.items():
        parameter = getattr(pipeline, part).get_parameter(name)
        parameter.data = parameter.data + scale * change
    return pipeline


def read_back_error(folder, source):
    """The largest error of a layer's weight, as a DoRA reads it from the export."""
    manifest, stock, errors = Manifest.read(folder), oracle.cached(source), []
    for part in manifest.with_role("prompt", "step"):
        weights = StoredWeights(folder, manifest, part)
        for name in {f"{layer}.weight" for layer in weights.layer_shapes()} & {*weights.shapes()}:
            expected = getattr(stock, part).get_parameter(name).data.numpy()
            errors.append(relative_error(weights.read(name), expected))
    return max(errors)


def assert_costs_no_precision(pipe, source, **request):
    """Two mixed adapters must leave a rounded export about as near to diffusers as it was."""
    stock, request = (
        oracle.load(source),
        {"seed": 1, "steps": 2, "width": 64, "height": 64} | request,
    )
    adapted, plain = (pipe.generate("a dog", lora=x, **request) for x in (write_two(stock), None))
    exact, before = (
        oracle.draw(each, oracle.arguments(plain.request))[0]
        for each in (stock, oracle.cached(source))
    )
    error, usual = relative_error(adapted.latents, exact), relative_error(plain.latents, before)
    assert error < 2 * usual < relative_error(before, exact)
