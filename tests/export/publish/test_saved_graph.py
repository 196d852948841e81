"""`--save-onnx`, and CLIP without its extra outputs."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import ExportError, InputError
from ortdiffusion.export import export_model, validate
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.graphs import load_graph
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE, snapshot

CLIP = {"only": "text_encoder", "provider": "cpu"}


def files():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.is_file())


def test_only_the_graph_and_its_weights_are_written(cli):
    flags = ("--only", "unet", "--save-onnx", "out/my unet.onnx", "--provider", "cpu")
    status, out, err = cli("export", DEMO_SOURCE, *flags)
    assert (status, Path(out.strip())) == (0, Path("out/my unet.onnx")) and "relative error" in err
    assert files() == ["out/my unet.onnx", "out/my unet.onnx.data"]
    moved = Path("out").rename("moved") / "my unet.onnx"
    rng = np.random.default_rng(0)
    sizes = {"sample": (1, 4, 8, 8), "timestep": (1,), "encoder_hidden_states": (1, 5, 64)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in sizes.items()}
    paths = (moved, DEMO_FOLDER / "unet" / "model.onnx")
    outputs = (onnxruntime.InferenceSession(path).run(None, inputs)[0] for path in paths)
    assert relative_error(*outputs) < 1e-5


def test_a_file_is_replaced_only_by_force_and_a_graph_that_passes(monkeypatch):
    export_model(DEMO_SOURCE, save_onnx="clip.onnx", external_data=False, **CLIP)
    assert files() == ["clip.onnx"]
    before = snapshot(Path())
    with pytest.raises(InputError, match=r"clip\.onnx exists"):
        export_model(DEMO_SOURCE, save_onnx="clip.onnx", **CLIP)
    with monkeypatch.context() as patch, pytest.raises(ExportError, match="differs from torch"):
        patch.setitem(validate.ERROR_BOUNDS, "fp32", -1)
        export_model(DEMO_SOURCE, save_onnx="clip.onnx", force=True, **CLIP)
    assert snapshot(Path()) == before
    export_model(DEMO_SOURCE, save_onnx="clip.onnx", force=True, **CLIP)
    assert files() == ["clip.onnx", "clip.onnx.data"]
    onnx.checker.check_model("clip.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_onnx": "a.onnx"}, "needs `only`"),
        ({"save_onnx": "a", **CLIP}, r"must end in \.onnx"),
        ({"save_onnx": "a.onnx", "output": "out", **CLIP}, "Leave out `output`"),
        ({"save_onnx": "a.onnx", "only": "unet", "cfg": "split"}, "two graphs"),
        ({"save_onnx": "copy/text_encoder/model.onnx", "force": True, **CLIP}, "of the export"),
        ({"only": "unet", "hidden_states": False}, "`hidden_states=False` has no effect"),
    ],
)
def test_conflicts_are_refused(demo_copy, options, message):
    before = files()
    with pytest.raises(InputError, match=message):
        export_model(DEMO_SOURCE, **options)
    assert files() == before


@pytest.mark.parametrize(("name", "least_skip"), [("sd15", 2), ("sdxl", 3)])
def test_clip_without_its_extra_outputs_draws_the_same(small, exported, name, least_skip):
    folder = exported(small(name), target="portable", hidden_states=False, slim=False)
    outputs = [each.name for each in load_graph(folder, "text_encoder").graph.output]
    assert outputs == ["last_hidden_state" if name == "sd15" else "penultimate_hidden_state"]
    lean, whole = (Pipeline(each, provider="cpu") for each in (folder, exported(small(name))))
    for key, values in whole.encode("a dog").items():
        assert relative_error(lean.encode("a dog")[key], values) < 1e-5
    with pytest.raises(InputError, match=r"--no-hidden-states has\. Lower it by 1"):
        lean.encode("a dog", clip_skip=least_skip)
    validation = Manifest.read(folder).validation
    assert validation.largest_errors.keys() == validation.graph_errors.keys()
    assert 0 < validation.largest_errors["unet"] < 1e-3
