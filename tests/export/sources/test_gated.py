"""The hub lists a gated repository's files, and refuses only their download."""

import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.single_files import in_one_file

SD15 = PRESETS["sd15"].repository
NARROW = "Please enable access to public gated repositories in your fine-grained token settings"


@pytest.fixture
def gated(hub, small, tmp_path):
    (files := tmp_path / "files").mkdir()
    save_file({"a": torch.ones(1)}, files / "a.safetensors")
    source = small("deep-sd")
    hub.repositories = {SD15: source, "me/gated": source, "me/open": source, "me/files": files}
    hub.repositories["me/export"] = DEMO_FOLDER
    hub.token, hub.open = "hf_member", {"me/open"}
    hub.strangers = {
        "hf_stranger": {"X-Error-Code": "GatedRepo"},
        "hf_narrow": {"X-Error-Message": NARROW},
    }
    return source


def test_the_error_names_the_page_of_whichever_repository_is_gated(gated, cli):
    save_file(in_one_file("sd1", gated), "mix.safetensors")
    for repository, *command in (
        ("me/gated", "export", "me/gated"),
        ("me/files", "export", "me/files/a.safetensors"),
        (SD15, "export", "mix.safetensors"),
        ("me/gated", "export", "mix.safetensors", "--config", "me/gated"),
        ("me/gated", "export", "me/open", "--vae", "me/gated"),
        ("me/files", "export", "me/open", "--vae", "me/files/a.safetensors"),
        ("me/files", "export", "me/open", "--checkpoint", "me/files/a.safetensors"),
        ("me/export", "generate", "a dog", "-m", "me/export"),
    ):
        status, _, err = cli(*command, "--provider", "cpu")
        assert status == 2 and f"{repository} is gated, and you aren't logged in" in err, command
        assert f"terms at https://huggingface.co/{repository}, then set HF_TOKEN or run" in err


@pytest.mark.parametrize(
    ("token", "cause"),
    [
        ("hf_revoked", "the hub didn't accept your token"),
        ("hf_stranger", "your token's account has no access"),
        ("hf_narrow", "your token may not read gated models"),
    ],
)
def test_a_token_that_does_not_do(gated, cli, monkeypatch, token, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    status, _, err = cli("export", "me/gated")
    assert status == 2 and cause in err and token not in err
    assert "Accept its terms at https://huggingface.co/me/gated" in err


def test_weights_are_refused_though_the_configs_are_in_the_cache(gated, hub, cli, monkeypatch):
    flags = ("--provider", "cpu", "--no-slim", "--validate", "none")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert cli("export", "me/gated", "--only", "vae_encoder", *flags)[0] == 0
    monkeypatch.delenv("HF_TOKEN")
    status, _, err = cli("export", "me/gated", "-o", "whole", *flags)
    assert status == 2 and "https://huggingface.co/me/gated" in err
