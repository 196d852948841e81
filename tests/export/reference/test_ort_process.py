"""What comes back from the process that runs an export without torch."""

import pytest

from ortdiffusion import add_on_info, model_info
from ortdiffusion.errors import ModelError
from ortdiffusion.export.reference.ort_process import run_without_torch
from ortdiffusion.messages import as_flag, worded


def generate(scratch, folder, **fields):
    job = {"folder": folder, "provider": "cpu", "requests": [{"prompt": "a dog", **fields}]}
    run_without_torch("generate", scratch, **job, to=[scratch / "a.png"])


def test_an_error_keeps_its_class_template_and_field(tmp_path):
    with pytest.raises(ModelError, match="give this one to `controlnet`") as caught:
        generate(tmp_path, add_on_info("demo-canny").folder)
    assert caught.value.field == "model"
    assert worded(caught.value.template, as_flag).endswith("give this one to --controlnet.")


def test_a_warning_is_logged_here(tmp_path, caplog):
    generate(tmp_path, model_info("demo").folder, steps=1, guidance=1, negative="a cat")
    assert "negative prompt has no effect" in caplog.text
