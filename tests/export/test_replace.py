"""`ortdiffusion replace`: a graph from another tool goes in only if it fits and is near enough."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from ortdiffusion import Pipeline, model_info
from ortdiffusion.errors import ExportError, InputError, ModelError
from ortdiffusion.export import export_model, replace_graph
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.measures import psnr
from tests.support.paths import DEMO_SOURCE, SUNSET, snapshot

DOG = {"seed": 1, "steps": 10}


class SavedInputs(quantization.CalibrationDataReader):
    def __init__(self, folder):
        self.files = iter(sorted(Path(folder).iterdir()))

    def get_next(self):
        return next((dict(np.load(file)) for file in self.files), None)


def edited(part, change, name="new.onnx"):
    """The demo's graph of this part, after `change`, as a file with its weights inside."""
    model = onnx.load(DEMO_FOLDER / part / "model.unfused.onnx")
    change(model.graph)
    onnx.save(model, name)
    return name


def then(op_type, *operands, **attributes):
    """A change that passes the first output through one more node."""

    def change(graph):
        name = graph.output[0].name
        (last,) = (node for node in graph.node if name in node.output)
        last.output[0] = "before"
        names = [f"operand_{number}" for number in range(len(operands))]
        graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, operands), names))
        graph.node.append(helper.make_node(op_type, ["before", *names], [name], **attributes))

    return change


def test_a_decoder_from_quantize_static(demo_copy, demo, cli):
    options = {"only": "vae_decoder", "target": "portable", "save_calibration": "inputs"}
    file = export_model(DEMO_SOURCE, save_onnx="decoder.onnx", provider="cpu", **options)
    quantization.quantize_static(
        *(file, "int8.onnx", SavedInputs("inputs/vae_decoder")),
        op_types_to_quantize=["Conv"],
        per_channel=True,
        reduce_range=True,  # without VNNI, sums would saturate
        activation_type=quantization.QuantType.QUInt8,
        use_external_data_format=True,
    )
    (demo_copy / "notes.txt").write_text("mine")
    before = model_info(demo_copy).fingerprint
    status, out, err = cli("replace", demo_copy, "vae_decoder", "int8.onnx", "--provider", "cpu")
    assert (status, out.strip()) == (0, str(demo_copy)), err
    print(err)
    for path in Path().glob("int8.onnx*"):
        path.unlink()

    manifest = Manifest.read(demo_copy)
    manifest.check_files(demo_copy, hashes=True)
    part, validation = manifest.parts["vae_decoder"], manifest.validation
    assert (part.precision, part.target, part.replaced_by) == ("int8", "portable", "int8.onnx")
    assert part.activation_bits == 8
    assert 1e-3 < validation.graph_errors["vae_decoder"] < 0.1
    assert validation.largest_errors["vae_decoder"] > 1e-3 > validation.graph_errors["unet"]
    files = sorted(path.name for path in (demo_copy / "vae_decoder").iterdir())
    assert files == ["model.onnx", "model.onnx.data"]  # no variant of the old one may win
    assert (demo_copy / "notes.txt").read_text() == "mine"
    assert model_info(demo_copy).fingerprint != before
    image = Pipeline(demo_copy, provider="cpu").generate("a dog", **DOG, lora=SUNSET).image
    assert 25 < psnr(image, demo.generate("a dog", **DOG, lora=SUNSET).image) < 60


def test_a_denoiser_runs_in_place_of_the_stages_and_refuses_a_lora(demo_copy, demo, caplog):
    file = edited("unet", then("Mul", np.float32(1.02)))
    with pytest.raises(ExportError, match=r"by 2\.0e-02, and the bound for fp32 is 1\.0e-03"):
        replace_graph(demo_copy, "unet", file, provider="cpu")
    replace_graph(demo_copy, "unet", file, max_error=0.03, provider="cpu")
    pipe = Pipeline(demo_copy, provider="cpu")
    image = pipe.generate("a dog", **DOG).image
    assert 30 < psnr(image, demo.generate("a dog", **DOG).image) < 60
    assert psnr(pipe.generate("a dog", **DOG, fast=True).image, image) > 30
    with pytest.raises(ModelError, match="can't take a LoRA"):
        pipe.generate("a dog", **DOG, lora=SUNSET)


def test_a_text_encoder_without_the_outputs_for_clip_skip(demo_copy, demo):
    options = {"only": "text_encoder", "target": "portable", "hidden_states": False}
    file = export_model(DEMO_SOURCE, save_onnx="clip.onnx", provider="cpu", **options)
    replace_graph(demo_copy, "text_encoder", file, provider="cpu")
    image = Pipeline(demo_copy, provider="cpu").generate("a dog", **DOG).image
    assert psnr(image, demo.generate("a dog", **DOG).image) >= 70


def rename_input(graph):
    graph.input[0].name = "z"
    graph.node.insert(0, helper.make_node("Identity", ["z"], ["latent_sample"]))


def fix_height(graph):
    graph.input[0].type.tensor_type.shape.dim[2].dim_value = 16


def take_integers(graph):
    graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8


def mangle_odd_sizes(graph):
    then("Slice", [0], [128], [3])(graph)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (rename_input, InputError, "lacks the input latent_sample; it needs the input z"),
        (fix_height, InputError, r"is float32 \[batch, 4, 16, latent_width\], not float32 \[b"),
        (take_integers, InputError, "its input latent_sample is uint8"),
        (mangle_odd_sizes, InputError, r"has the shape \[1, 3, 96, 128\] where"),
        (then("Mul", np.float32(0.5)), ExportError, "differs from the present vae_decoder by 5"),
        (then("Div", np.float32(0)), ExportError, "NaN or infinite.*as it was"),
        (then("Nonesuch"), ExportError, r"Can't load new\.onnx.*Nonesuch.*as it was"),
    ],
)
def test_a_wrong_or_worse_graph_changes_nothing(demo_copy, change, error, message):
    file, before = edited("vae_decoder", change), snapshot(demo_copy)
    with pytest.raises(error, match=message):
        replace_graph(demo_copy, "vae_decoder", file, provider="cpu")
    assert snapshot(demo_copy) == before
    assert sorted(path.name for path in Path().iterdir()) == ["copy", "new.onnx"]


def test_a_flat_picture_is_refused_at_any_bound(demo_copy):
    file = edited("vae_decoder", then("Mul", np.float32(0)))
    with pytest.raises(ExportError, match="one flat colour"):
        replace_graph(demo_copy, "vae_decoder", file, max_error=2, provider="cpu")


def test_mistakes_in_the_arguments(demo_copy, exported, cli):
    decoder = DEMO_FOLDER / "vae_decoder" / "model.onnx"
    Path("text.onnx").write_text("not a graph")
    shutil.copy(decoder, "alone.onnx")
    part = shutil.copytree(exported(DEMO_SOURCE, only="vae_decoder"), "part")
    for arguments, message in {
        ("demo", "vae_decoder", decoder): "Copy",
        ("someone/model", "vae_decoder", decoder): "hf download",
        (demo_copy, "decoder", decoder): "Did you mean",
        (demo_copy, "unet", decoder): "doesn't fit as the unet",
        (demo_copy, "vae_decoder", "absent.onnx"): "Can't read absent.onnx",
        (demo_copy, "vae_decoder", "text.onnx"): "Can't read text.onnx as ONNX",
        (demo_copy, "vae_decoder", "alone.onnx"): "model.onnx.data, which is missing",
        (demo_copy, "vae_decoder", decoder, "--max-error", 0): "above 0",
        (part, "vae_decoder", decoder): "an export of the whole model",
    }.items():
        status, _, err = cli("replace", *arguments)
        assert status == 2 and message in err
