"""Which layer a LoRA's key is for, and the alpha that its header states."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ortdiffusion.errors import InputError
from ortdiffusion.runtime.adapters.lora import read_lora
from ortdiffusion.runtime.library import DEMO_FOLDER
from ortdiffusion.runtime.models import NAMINGS
from tests.support.loras import random_factors, wrapped, write_peft

QUERY = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
CLIP = "encoder.layers.0.self_attn.q_proj"
KOHYA = {"ss_network_module": "networks.lora", "ss_network_alpha": "1.0", "ss_network_dim": "2"}


@pytest.fixture(scope="module")
def read(demo):
    """read(tensors, header): each changed layer's difference, by part and layer."""
    weights = demo._model.weights()

    def differences(tensors, header=None):
        save_file(tensors, "a.safetensors", header)
        changes = read_lora("a.safetensors", weights, ["text_encoder"], NAMINGS).changes
        return {(p, n): c.terms[0].dense() for p in changes for n, c in changes[p].items()}

    return differences


def pair(owner, width=96, names=("lora_A", "lora_B"), value=0.5):
    """Factors of rank 2, whose product is twice `value` everywhere."""
    down, up = np.full((2, width), value, np.float32), np.ones((width, 2), np.float32)
    return {f"{owner}.{names[0]}.weight": down, f"{owner}.{names[1]}.weight": up}


def test_random_wrappers_leave_every_layer_its_own_change(read):
    tensors = load_file(write_peft("plain.safetensors", random_factors(DEMO_FOLDER, rank=1)))
    expected, rng = read(tensors), random.Random(0)
    for _ in range(12):
        found = read(wrapped(tensors, rng))
        assert found.keys() == expected.keys()
        assert all(np.array_equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    "owner",
    [
        f"lora_unet_{QUERY}",
        QUERY.replace("mid_block.attentions.0", "state_dict.G.middle_block.1"),
        QUERY.replace(".attn1", "._orig_mod.attn1"),
        QUERY.replace(".attn1", "._fsdp_wrapped_module._checkpoint_wrapped_module.attn1"),
        "lora_unet_" + QUERY.replace(".attn1", "._orig_mod.attn1").replace(".", "_"),
    ],
)
def test_wrappers_of_either_style_and_inside_the_name(read, owner):
    assert read(pair(owner)).keys() == {("unet", QUERY)}


@pytest.mark.parametrize(
    ("owner", "width", "message"),
    [
        (f"pipe.controlnet.{QUERY}", 96, "named for another network"),
        ("lora_control_model_" + QUERY.replace(".", "_"), 96, "named for another network"),
        (f"image_encoder.vision_model.{CLIP}", 64, "named for another network"),
        (f"text_encoder.{QUERY}", 96, "match no layer"),
        (f"unet.extra_{QUERY}", 96, "match no layer"),
        (f"unet.{CLIP}", 64, "match no layer"),
        (f"module.text_encoder_2.text_model.{CLIP}", 64, "match no layer"),
    ],
)
def test_another_networks_layer_of_the_same_name_is_refused(read, owner, width, message):
    with pytest.raises(InputError, match=message):
        read(pair(owner, width))


def test_of_two_encoders_the_name_decides_then_the_shape_and_then_pefts_config():
    def parts_of(wrapper, width, widths=(8, 12), name="a.safetensors"):
        networks = {
            part: SimpleNamespace(layer_shapes={CLIP: (n, n)}.copy, shapes=dict)
            for part, n in zip(("text_encoder", "text_encoder_2"), widths, strict=True)
        }
        save_file(pair(f"{wrapper}.text_model.{CLIP}", width), name)
        return [*read_lora(name, networks, [*networks], NAMINGS).changes]

    assert parts_of("conditioner.embedders.0.transformer", 8) == ["text_encoder"]
    assert parts_of("base_model.model", 12) == ["text_encoder_2"]
    assert parts_of("text_encoders.clip_g.transformer", 8, (8, 8)) == ["text_encoder_2"]
    with pytest.raises(InputError, match="which is 12 x 12, not 8 x 8"):
        parts_of("ema.te1", 12)
    with pytest.raises(InputError, match="fits both text_encoder and text_encoder_2"):
        parts_of("base_model.model", 8, (8, 8))
    config = {"auto_mapping": {"base_model_class": "CLIPTextModelWithProjection"}}
    Path("adapter_config.json").write_text(json.dumps(config))
    assert parts_of("base_model", 8, (8, 8), "adapter_model.safetensors") == ["text_encoder_2"]


def test_two_adapters_for_one_layer_are_refused_unless_they_are_equal(read):
    first = pair(f"student.{QUERY}")
    assert (read(first | pair(f"ema.{QUERY}"))["unet", QUERY] == 1).all()
    with pytest.raises(InputError, match=r"two different adapters.*ema\..* and student\."):
        read(first | pair(f"ema.{QUERY}", value=1))
    with pytest.raises(InputError, match=r"two different adapters.*lora_A\.ink\.weight"):
        read(first | pair(f"student.{QUERY}", names=("lora_A.ink", "lora_B.ink"), value=1))


@pytest.mark.parametrize(
    ("header", "gains"),
    [
        ({"unet.lora_alpha": "6", "unet.r": "2"}, (3, 1)),
        ({"diffusion_model.lora_alpha": "6", "text_encoder.lora_alpha": "1.0"}, (3, 0.5)),
        ({"lora_alpha": "6", "text_encoder.lora_alpha": "4", "lora_rank": "2"}, (3, 2)),
        ({"alpha": "8"}, (4, 4)),
        ({"alpha": "0.3", "network_alpha": "8"}, (4, 4)),
        ({"lora_alpha": "2", "use_rslora": "True"}, (2**0.5, 2**0.5)),
        ({"lora_alpha": "2", "use_rslora": "False", "alpha_pattern": '{"to_q": 5}'}, (2.5, 1)),
        ({"lora_config": json.dumps({"r": 2, "lora_alpha": 3})}, (1.5, 1.5)),
        ({"lora_adapter_metadata": '{"unet.lora_alpha": 6}', "unet.lora_alpha": "6"}, (3, 1)),
        ({"ss_network_alpha": "1"}, (0.5, 0.5)),
        (KOHYA, (1, 1)),  # whose converter has put alpha into the factors
        ({"ss_network_alpha": "Dynamic"}, (1, 1)),
        ({"lora_alpha": "None", "r": "2", "optimizer.alpha": "0.99"}, (1, 1)),
    ],
)
def test_the_alpha_that_a_header_states(read, header, gains, caplog):
    found = read(pair(f"unet.{QUERY}") | pair(f"text_encoder.{CLIP}", 64), header)
    np.testing.assert_allclose(found["unet", QUERY], gains[0], rtol=1e-6)
    np.testing.assert_allclose(found["text_encoder", CLIP], gains[1], rtol=1e-6)


def test_kohyas_header_counts_only_where_a_layer_has_no_alpha_of_its_own(read):
    header = KOHYA | {"ss_network_args": '{"conv_dim": "2", "conv_alpha": "4"}'}
    tensors, conv = pair(QUERY, names=("lora_down", "lora_up")), "mid_block.resnets.0.conv1"
    tensors[f"{conv}.lora_down.weight"] = np.full((2, 96, 3, 3), 0.5, np.float32)
    tensors[f"{conv}.lora_up.weight"] = np.ones((96, 2, 1, 1), np.float32)
    found = read(tensors, header)
    assert (found["unet", QUERY] == 0.5).all() and (found["unet", conv] == 2).all()
    found = read(tensors | {f"{QUERY}.alpha": np.array(6, np.float32)}, header)
    assert (found["unet", QUERY] == 3).all()


def test_a_whole_lokr_has_no_alpha(read):
    sides = {"w1": (4, 4), "w2": (24, 24)}
    tensors = {f"{QUERY}.lokr_{n}": np.ones(shape, np.float32) for n, shape in sides.items()}
    assert (read(tensors, {"lora_alpha": "16", "r": "10000"})["unet", QUERY] == 1).all()


def test_an_alpha_that_is_no_number_is_refused(read):
    with pytest.raises(InputError, match=r"The metadata in a\.safetensors can't be read"):
        read(pair(QUERY), {"lora_alpha": "high"})
