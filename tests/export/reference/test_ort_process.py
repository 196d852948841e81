"""What comes back from the process that runs an export without torch."""

import pytest

from ortdiffusion import add_on_info, model_info
from ortdiffusion.errors import ModelError
from ortdiffusion.export.reference import ort_process
from ortdiffusion.messages import as_flag, worded


def generate(scratch, folder, **fields):
    requests, files = [{"prompt": "a dog", **fields}], [scratch / "a.png"]
    ort_process.run_without_torch(scratch, ort_process.generate, folder, "cpu", requests, files)


def test_an_error_keeps_its_class_template_and_field(tmp_path):
    with pytest.raises(ModelError, match="give this one to `controlnet`") as caught:
        generate(tmp_path, add_on_info("demo-canny").folder)
    assert caught.value.field == "model"
    assert worded(caught.value.template, as_flag).endswith("give this one to --controlnet.")


def test_a_warning_is_logged_here(tmp_path, caplog):
    generate(tmp_path, model_info("demo").folder, steps=1, guidance=1, negative="a cat")
    assert "negative prompt has no effect" in caplog.text
