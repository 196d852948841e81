"""`[before:after:0.5]` and `[a|b]`."""

import random

import pytest

from ortdiffusion.errors import InputError
from ortdiffusion.interop.prompts import prompt_at_each_step
from ortdiffusion.runtime.generation import denoiser


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("x [a:b:0.5] y", "x a y,x a y,x b y,x b y"),
        ("[a:b:.3]", "a,b,b,b"),
        ("[a:b: 3 ]", "a,a,a,b"),
        ("[a:b:1]", "a,b,b,b"),
        ("[a:b:1.0]", "a,a,a,a"),
        ("[a:b:0]", "b,b,b,b"),
        ("x[b:2]", "x,x,xb,xb"),
        ("x[:b:2]", "x,x,xb,xb"),
        ("x[a::2]", "xa,xa,x,x"),
        ("[a|b|c]", "a,b,c,a"),
        ("x[a|]", "xa,x,xa,x"),
        ("[a:[b:c:3]:1]", "a,b,b,c"),
        ("[[a|b]:c:0.75][d|e]", "ad,be,ad,ce"),
        ("[(a:1.2)|[b]]", "(a:1.2),[b],(a:1.2),[b]"),
        ("([a:b:2]:1.3)", "(a:1.3),(a:1.3),(b:1.3),(b:1.3)"),
        (r"[a\:b:c\]:2]", r"a\:b,a\:b,c\],c\]"),
        ("[a (:b:2]", "a (,a (,b,b"),
        ("[ [a|b]", "[ a,[ b,[ a,[ b"),
    ],
)
def test_the_web_uis_meaning(prompt, expected):
    assert prompt_at_each_step(prompt, 4) == expected.split(",")


@pytest.mark.parametrize(
    "prompt",
    ["[a]", "[a:b]", "[a:b:c:1]", "[a|b:1]", "(a|b)", "(a:b:2)", "[a|b", r"\[a|b]", "[a:1e9]"],
)
def test_other_brackets_stay(prompt):
    assert prompt_at_each_step(prompt, 2) == [prompt] * 2


def test_any_text_only_loses_characters():
    rng = random.Random(0)
    hard = ["[" * 50_000 + "]" * 50_000, "[" + "(:" * 49_000 + "]", "[a:" + "9" * 99_000 + "]"]
    for prompt in (*hard, *("".join(rng.choices("[[]]():|\\a1.", k=20)) for _ in range(3000))):
        for text in prompt_at_each_step(prompt, 3):
            rest = iter(prompt)
            assert all(letter in rest for letter in text)


def test_a_switch_that_never_comes_is_pointed_out(caplog):
    prompt_at_each_step("[a:b:0.9] [c|d]", 20)
    assert not caplog.text
    prompt_at_each_step("a [dog:1.2]", 20)
    assert "'[dog:1.2]' never switches in 20 steps" in caplog.text


def test_encode_says_that_it_cannot_follow_a_change(demo, caplog):
    demo.encode("a [dog|cat]")
    assert "'[dog|cat]' is read as words" in caplog.text


def test_limits(demo, monkeypatch):
    with pytest.raises(InputError, match="over 1,000 parts"):
        demo.generate("[a|" * 1001 + "]" * 1001)
    size = demo.encode("a dog")["prompt_embeds"].nbytes
    monkeypatch.setattr(denoiser, "MAX_EMBEDS_BYTES", 3 * size)
    demo.generate("[a|b]", steps=3, width=32, height=32)
    with pytest.raises(InputError, match="change less often"):
        demo.generate("[a|b|c]", steps=3, width=32, height=32)


def test_fast_forecasts_nothing_across_a_change(demo):
    options = {"steps": 12, "seed": 1, "width": 32, "height": 32}
    full, fast = (demo.generate("a [dog|cat]", fast=each, **options) for each in (False, True))
    assert fast.image == full.image


def test_without_weighting_the_brackets_are_words(demo):
    options = {"steps": 2, "seed": 1, "width": 32, "height": 32}
    literal = demo.generate(r"a \[dog|cat\]", **options).image
    assert demo.generate("a [dog|cat]", weighting=False, **options).image == literal
    assert demo.generate("a [dog|cat]", **options).image != literal
