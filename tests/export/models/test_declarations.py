"""Shared code knows a family only by what it declares."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import ExportOptions, export_model
from ortdiffusion.export.models import LAYOUTS
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.matching import Alias, Parameters
from ortdiffusion.export.sources.single_file import FineTune, Layout, open_single_file
from ortdiffusion.export.sources.source import Component, open_source

FUSED = "double_blocks.0.qkv_mlp.weight"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "transfromer"}, "Did you mean 'transformer'"),
        ({"only": "unet", "patch_size": 2}, '`patch_size` has no effect with `only="unet"`'),
        ({"only": "transformer", "prediction_type": "v"}, "`prediction_type` has no effect"),
    ],
)
def test_only_is_checked_before_a_single_file_is_downloaded(hub, tmp_path, options, message):
    save_file({"weight": torch.ones(1)}, tmp_path / "mix.safetensors")
    hub.repositories["me/mix"] = tmp_path
    with pytest.raises(InputError, match=message) as refusal:
        export_model("me/mix/mix.safetensors", **options)
    assert not hub.downloads and refusal.value.field == list(options)[-1]


def test_the_first_checks_import_without_torch():
    script = "import sys; sys.modules['torch'] = None; import ortdiffusion.export.job"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_another_familys_transformer_is_not_taken_for_z_images(z_image, caplog):
    encoder = "text_encoders.t5xxl."
    layout = Layout("Other", "other", {"text_encoder_2": encoder}, (FUSED,), "transformer")
    save_file({FUSED: torch.ones(1), f"{encoder}shared.weight": torch.ones(1)}, "a.safetensors")
    options = ExportOptions(config=z_image)
    file = Checkpoint.open("a.safetensors", [Path("a.safetensors")])
    source = open_single_file(file, [*LAYOUTS, layout], options, Vae.sizes_in)
    held = {folder: list(file.tensors) for folder, file in source.weights.items()}
    assert held == {"transformer": [FUSED], "text_encoder_2": ["shared.weight"]}
    assert Component(source, "vae").source is source.base
    assert "Z-Image" not in caplog.text


def test_a_fine_tune_is_judged_by_its_own_networks_names():
    def aliases_of(name):
        return [Alias(FUSED, lambda stored: stored.transposed())]

    name = "single_transformer_blocks.0.to_q.weight"
    weight = torch.arange(6.0).reshape(2, 3)
    save_file({FUSED: weight}, path := Path("tuned.safetensors"))
    own = Parameters({name: (3, 2)}, lambda name: [name], aliases_of, ())
    assert FineTune(path, own, [name], False).match.tensors[name].read().equal(weight.T)
    with pytest.raises(ModelError, match="of another family than this model"):
        FineTune(path, own, ["layers.0.to_q.weight"], False)


def test_the_configs_of_any_network_are_downloaded(hub, small, tmp_path):
    folder = shutil.copytree(small("sd15"), tmp_path / "model")
    shutil.copytree(folder / "text_encoder", folder / "text_encoder_3")
    hub.repositories["me/model"] = folder
    third = open_source("me/model", None, False).folder / "text_encoder_3"
    assert [path.name for path in third.iterdir()] == ["config.json"]
