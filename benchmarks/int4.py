"""What int4 costs a trained language model, beside the noise that its validation bound comes from.

python -m benchmarks.int4 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import torch
import transformers

from ortdiffusion.export.measure.int4 import CALIBRATION_PROMPTS
from ortdiffusion.export.precision.rotated import rotated
from ortdiffusion.export.precision.rounding import round_blocks
from ortdiffusion.export.precision.sketches import Sketch, sketching
from ortdiffusion.export.reference.examples import PROMPTS
from ortdiffusion.export.reference.in_torch import weight_noise


def main(name: str) -> None:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    model = getattr(model, "encoder", model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    layers = {n: m.weight for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}

    def states(prompts: tuple[str, ...] = PROMPTS) -> torch.Tensor:
        rows = (tokenizer(prompt, return_tensors="pt") for prompt in prompts)
        runs = (model(**row, output_hidden_states=True) for row in rows)
        return torch.cat([run.hidden_states[-1 if "t5" in name else -2][0] for run in runs])

    def show(label: str) -> None:
        shares = (states() - exact).norm(dim=1) / exact.norm(dim=1)  # as validation weighs tokens
        print(f"{label:15} {shares.square().mean().sqrt():.1%}")

    exact, sketches = states(), dict[str, Sketch]()
    with weight_noise(model, layers):
        show("noise")
    with sketching(model, layers, sketches):
        states(CALIBRATION_PROMPTS)
    originals = {layer: weight.clone() for layer, weight in layers.items()}
    for label, known in ("uncalibrated", {}), ("calibrated", sketches):
        for layer, weight in layers.items():
            levels, scales, balance = round_blocks(originals[layer], 4, 32, known.get(layer))
            rows = rotated((levels * scales[..., None]).flatten(1))
            weight.copy_(rows[:, : len(balance)] * balance)
        show(label)


if __name__ == "__main__":
    main(sys.argv[1])
