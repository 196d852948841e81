"""The measurements behind int4's validation bound, on a trained language model.

python -m benchmarks.int4 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import numpy as np
import torch
import transformers

from ortdiffusion.export.layers import Module, ModuleWeights
from ortdiffusion.export.precision.converted import BlockMatmul
from ortdiffusion.export.reference.examples import PROMPTS
from ortdiffusion.export.reference.in_torch import weight_noise
from ortdiffusion.onnxgraph.builder import Graph


def round_weights(model: Module, layers: list[str]) -> None:
    """Replace these layers' weights by what their int4 stands for."""
    quantiser = BlockMatmul(
        ModuleWeights(Graph("int4", 20, True), model, lambda name: np.empty(0)), 4, 32
    )
    for weight in (model.get_submodule(name).weight for name in layers):
        pieces = quantiser.convert(weight.numpy())
        levels = np.stack([pieces[""] & 15, pieces[""] >> 4], -1).astype(np.float32) - 8
        blocks = levels.reshape(*pieces[".scales"].shape, -1) * pieces[".scales"][..., None]
        weight.copy_(torch.from_numpy(blocks.reshape(weight.shape) * pieces[".balance"]))


def main(name: str) -> None:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    layers = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]

    def states() -> list[torch.Tensor]:
        rows = (tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS)
        return [model(**row, output_hidden_states=True).hidden_states[-2][0] for row in rows]

    exact = states()
    with weight_noise(model, layers):
        noisy = states()
    round_weights(model, layers)
    for prompt, right, *others in zip(PROMPTS, exact, noisy, states(), strict=True):
        # Tokens are weighed alike, as validation does.
        shares = ((each - right).norm(dim=1) / right.norm(dim=1) for each in others)
        noise, int4 = (float(each.square().mean().sqrt()) for each in shares)
        print(f"{prompt:45} int4 {int4:.1%}, noise {noise:.1%}, ratio {int4 / noise:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
