"""T5 on trained weights, against transformers. Random ones hide how much its padding magnifies."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from ortdiffusion.export import export_model
from ortdiffusion.manifest import GRAPH_FILE, Manifest
from ortdiffusion.runtime.inspector import Inspector
from ortdiffusion.runtime.tokenizer import PromptTokenizer
from tests.support.measures import relative_error

pytestmark = pytest.mark.study

PART = "text_encoder_2"
SHORT = "a watercolour portrait of an old woman reading a newspaper in a Paris café, soft light"
OVER_LONG = f"{SHORT}. " * 30


@pytest.fixture(scope="module")
def source():
    """google/flan-t5-small, whose file has the decoder too."""
    folder = Path(os.environ.get("ORTDIFFUSION_T5", "absent"))
    if not (folder / "model.safetensors").is_file():
        absent = pytest.fail if os.environ.get("ORTDIFFUSION_REQUIRE_T5") else pytest.skip
        absent("needs `make trained-t5`, and its folder in ORTDIFFUSION_T5")
    return folder


@pytest.fixture(scope="module")
def error_of(source):
    stock = transformers.T5EncoderModel.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def measure(prompt, length=512, provider="cpu", **options):
        options |= {"static": True, "sequence_length": length} if length != 512 else {}
        folder = export_model(source, "out", only=PART, slim=False, validate="none", **options)
        rules = Manifest.read(folder).parts[PART].tokenization
        ids = np.int32([PromptTokenizer(folder / rules.folder, rules)(prompt)[0]])
        actual = Inspector(folder, provider).run(PART, {"input_ids": ids}, GRAPH_FILE)
        given = tokenizer([prompt], padding="max_length", max_length=length, truncation=True)
        np.testing.assert_array_equal(ids, given.input_ids)
        with torch.no_grad():
            expected = stock(torch.tensor(given.input_ids)).last_hidden_state
        error = relative_error(actual["prompt_embeds"], expected.numpy())
        print(f"relative error {error:.1e}")
        return error

    return measure


@pytest.mark.parametrize(
    ("precision", "prompt", "bound"),
    [("fp32", SHORT, 1e-4), ("int8", SHORT, 0.1), ("int8", OVER_LONG, 0.02)],
    ids=["fp32", "int8", "int8 without padding"],
)
def test_it_stays_near_transformers(error_of, precision, prompt, bound):
    assert error_of(prompt, precision=precision) < bound


def test_fp16_stays_near_transformers_on_webgpu(error_of, webgpu):
    # Few tokens, since a software adapter is slow.
    assert 1e-4 < error_of(SHORT, 32, webgpu, precision="fp16", target="portable") < 0.05
