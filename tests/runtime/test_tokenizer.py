import random

import pytest

from ortdiffusion.interop.prompts import Fragment
from ortdiffusion.manifest import Tokenization
from ortdiffusion.runtime.tokenizer import PromptTokenizer, pad_id
from tests.support.paths import read_json

pytestmark = pytest.mark.slow

PROMPTS = [
    "",
    "  \t\n ",
    "Wow!!! It's a dog, isn't it? (really...) #1 $3.50 a_b!",
    "Café naïve ÅNGSTRÖM Straße e\u0301",
    "一只在草地上奔跑的狗 いぬ 개",
    "🐕 👨‍👩‍👧 ❤️",
    "a <|endoftext|> b <|startoftext|> &amp;",
    *("dog " * count for count in (74, 75, 76, 300)),
    "dog " * 74 + "antidisestablishmentarianism",
]


@pytest.mark.parametrize(
    "name",
    [
        *(f"{model}/tokenizer" for model in ("sd15", "sd15-inpaint", "sd21", "lcm-dreamshaper")),
        *(f"{model}/tokenizer{n}" for model in ("sdxl", "sdxl-turbo") for n in ("", "_2")),
        "sdxl-refiner/tokenizer_2",
    ],
)
def test_published_ids_equal_transformers(name, model_configs, tmp_path):
    padding = 0 if name.endswith("_2") or "sd21" in name else 49407
    assert_ids_equal_transformers(model_configs / name, padding, tmp_path)


@pytest.mark.parametrize(("name", "pad"), [("tokenizer", "<|endoftext|>"), ("tokenizer_2", "!")])
def test_made_up_ids_equal_transformers(name, pad, small, tmp_path):
    folder = small("sdxl") / name
    assert_ids_equal_transformers(folder, read_json(folder / "vocab.json")[pad], tmp_path)


def assert_ids_equal_transformers(folder, padding, tmp_path):
    transformers = pytest.importorskip("transformers")
    from ortdiffusion.export.networks.clip import ClipText
    from ortdiffusion.export.publish.parts import write_tokenizer
    from ortdiffusion.export.sources.source import Component, open_folder

    part = Component(open_folder(folder.parent), folder.name.replace("tokenizer", "text_encoder"))
    written = write_tokenizer(ClipText(part), tmp_path / "t", 77)
    ours = PromptTokenizer(tmp_path / "t", written)
    rng = random.Random(0)
    prompts = PROMPTS + ["".join(rng.choices("".join(PROMPTS[:7]), k=60)) for _ in range(50)]
    stock = transformers.CLIPTokenizer.from_pretrained(folder)
    expected = stock(prompts, padding="max_length", max_length=77, truncation=True).input_ids
    assert [list(ours(p)[0]) for p in prompts] == expected
    assert [[t.id for t in ours.chunks([[Fragment(p)]], True)[0]] for p in prompts] == expected
    from_vocabulary = PromptTokenizer(folder, Tokenization("", 77, pad_id(folder)))
    assert [list(from_vocabulary(p)[0]) for p in prompts] == expected
    assert expected[0][-1] == padding


def test_a_cut_prompt_warns_with_what_was_left_out(caplog):
    from ortdiffusion.runtime.library import DEMO_FOLDER

    path = DEMO_FOLDER / "tokenizer"
    tokenizer = PromptTokenizer(path, Tokenization("tokenizer", 77, 0))
    tokenizer("dog " * 75)
    assert not caplog.records
    tokenizer("dog " * 75 + "green cat")
    tokenizer.chunks([[Fragment("dog " * 75 + "green cat")]], only_one=True)
    assert [message.partition("Left out: ")[2] for message in caplog.messages] == ["green cat"] * 2
