"""export/optional_cfg_scale.py, against the torch module that it exports."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.support.graphs import session
from tests.support.measures import relative_error
from tests.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's, of its tracer
RECIPE = runpy.run_path(ROOT / "export" / "optional_cfg_scale.py")
Denoiser = RECIPE["Denoiser"]


def example():
    torch.manual_seed(1)
    return {"prompt": torch.randn(3, 64), "sample": torch.randn(3, 4, 6, 10)}


def assert_matches(path, module, inputs):
    merged, feeds = session(path), {name: value.numpy() for name, value in inputs.items()}
    assert {each.name for each in merged.get_inputs()} == {*inputs, "cfg_scale"}
    with torch.no_grad():
        assert relative_error(merged.run(None, feeds)[0], module(**inputs, cfg_scale=None)) < 1e-5
        for scale in (0.0, 1.0, -2.0, 5.0):
            (actual,) = merged.run(None, feeds | {"cfg_scale": np.array(scale, np.float32)})
            assert relative_error(actual, module(**inputs, cfg_scale=torch.tensor(scale))) < 1e-5


def test_both_branches_at_another_size_with_the_weights_stored_once():
    torch.manual_seed(0)
    RECIPE["main"]("out/m.onnx")
    torch.manual_seed(0)
    module = Denoiser()
    onnx.checker.check_model("out/m.onnx", full_check=True)
    assert_matches("out/m.onnx", module, example())
    weights = sum(each.nbytes for each in module.parameters() if each.ndim > 1)
    assert Path("out/m.onnx.data").stat().st_size == weights
    with pytest.raises(FileExistsError, match="name another"):
        RECIPE["main"]("out/m.onnx")


class NegativePrompt(Denoiser):
    """Has no default for `cfg_scale`, an input that only guidance reads, and dropout."""

    def forward(self, sample, cfg_scale, negative=None, *, prompt):
        positive = torch.nn.functional.dropout(self.predict(sample, prompt), 0.5, self.training)
        if cfg_scale is None:
            return positive
        return positive + cfg_scale * (positive - self.predict(sample, negative))


def test_a_module_of_another_signature():
    module, plain = NegativePrompt(), example()
    inputs = {"cfg_scale": torch.tensor(3.0), "negative": -plain["prompt"], **plain}
    merged = session(RECIPE["export_module"](module, inputs, {}, "m.onnx"))
    for given in (inputs, plain):
        (actual,) = merged.run(None, {name: value.numpy() for name, value in given.items()})
        assert relative_error(actual, module(**{"cfg_scale": None} | given).detach()) < 1e-5


class BranchesOnTheValue(Denoiser):
    def forward(self, sample, prompt, cfg_scale):
        is_guided = cfg_scale is not None and cfg_scale > 1
        return super().forward(sample, prompt, cfg_scale if is_guided else None)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_branch_that_tracing_freezes_is_refused():
    inputs = example() | {"cfg_scale": torch.tensor(3.0)}
    with pytest.raises(ValueError, match="when cfg_scale is 0"):
        RECIPE["export_module"](BranchesOnTheValue(), inputs, {}, "m.onnx")
    assert not list(Path().iterdir())
