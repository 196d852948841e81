"""`hidden_states=False` leaves CLIP only the outputs that the model's denoiser reads."""

import shutil

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError
from ortdiffusion.export import export_model, replace_graph
from ortdiffusion.export.layers import Layers
from ortdiffusion.export.networks import Sizes
from ortdiffusion.onnxgraph.builder import Graph
from tests.support import flux
from tests.support.graphs import load_graph
from tests.support.loras import random_factors, write_kohya
from tests.support.reading import contents_of

LAST, POOLED, PENULTIMATE = "last_hidden_state", "pooler_output", "penultimate_hidden_state"
REQUEST = {"seed": 1, "steps": 2, "width": 64, "height": 64}
UNCHECKED = {"provider": "cpu", "validate": "none"}


def outputs_of(source, part, **options):
    network = contents_of(source, **options).networks[part]
    return list(network.build(Graph(part, 20, True), Sizes(), Layers).outputs)


@pytest.mark.parametrize(
    ("name", "part", "expected"),
    [
        ("sd15", "text_encoder", [LAST]),
        ("sd21", "text_encoder", [LAST]),
        ("sdxl", "text_encoder", [PENULTIMATE]),
        ("sdxl", "text_encoder_2", [PENULTIMATE, "text_embeds"]),
        ("refiner", "text_encoder_2", [PENULTIMATE, "text_embeds"]),
    ],
)
def test_only_what_the_denoiser_reads_is_left(small, name, part, expected):
    assert outputs_of(small(name), part, hidden_states=False) == expected
    assert outputs_of(small(name), part, hidden_states=False, only=part) == expected
    whole = outputs_of(small(name), part)
    assert whole[:5] == [LAST, POOLED, PENULTIMATE, "hidden_states", "normed_hidden_states"]


def test_a_lone_first_clip_keeps_what_any_family_reads(small):
    expected = {
        "text_encoder": [LAST, POOLED, PENULTIMATE],
        "text_encoder_2": [PENULTIMATE, "text_embeds"],
    }
    for part, outputs in expected.items():
        assert outputs_of(small("sdxl") / part, part, hidden_states=False, only=part) == outputs


def test_fluxs_clip_has_nothing_to_leave_out(small):
    assert outputs_of(small(flux.write), "text_encoder") == [POOLED]
    with pytest.raises(InputError, match="`hidden_states=False` has no effect") as refusal:
        contents_of(small(flux.write), hidden_states=False)
    assert refusal.value.field == "hidden_states"


@pytest.mark.parametrize(("name", "least_skip"), [("sd15", 2), ("sdxl", 3)])
def test_the_pixels_are_the_same_with_a_lora_too(small, exported, name, least_skip):
    folder = exported(small(name))
    lean = shutil.copytree(folder, "lean")
    for part in contents_of(small(name)).family.text_encoders:
        export_model(small(name), lean, only=part, hidden_states=False, force=True, **UNCHECKED)
    lora = write_kohya("clip.safetensors", random_factors(folder, "^text_encoder"))
    with Pipeline(folder, provider="cpu") as whole, Pipeline(lean, provider="cpu") as pipe:
        images = [pipe.generate("a dog", lora=given, **REQUEST).image for given in ((), lora)]
        assert images == [whole.generate("a dog", lora=n, **REQUEST).image for n in ((), lora)]
        assert images[0] != images[1]
        with pytest.raises(InputError, match=r"--no-hidden-states has\. Lower it by 1"):
            pipe.encode("a dog", clip_skip=least_skip)


def test_sdxls_first_clip_loses_its_last_layer_and_replaces_no_other(small, demo_copy):
    options = {"only": "text_encoder", "hidden_states": False, "provider": "cpu"}
    folder = export_model(small("sdxl"), "first", **options)
    last = contents_of(small("sdxl")).networks["text_encoder"].config.num_hidden_layers - 1
    weights = " ".join(each.name for each in load_graph(folder, "text_encoder").graph.initializer)
    assert f"layers.{last - 1}." in weights and f"layers.{last}." not in weights
    with pytest.raises(InputError, match=f"it lacks the output {LAST}"):
        replace_graph(demo_copy, "text_encoder", folder / "text_encoder" / "model.onnx")
