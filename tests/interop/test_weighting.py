"""The web UI's prompt syntax, sampler names and noise."""

import random
import sys

import numpy as np
import pytest

from ortdiffusion.errors import InputError
from ortdiffusion.interop.prompts import escape, parse, unsupported_syntax
from ortdiffusion.runtime.sampling.noise import CudaNoise, philox
from ortdiffusion.runtime.tokenizer import Token, in_chunks

PIECES = [*"()[]\\:. \n|a1犬", ":1.5)", ":-.5 )", " BREAK ", "1.2.3"]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("", []),
        ("a (big) [red] dog", [("a ", 1), ("big", 1.1), (" ", 1), ("red", 0.9091), (" dog", 1)]),
        ("((a) b: 2 )", [("a", 2.2), (" b", 2)]),
        ("(a:.5)(b:-1)(c:+2.)", [("a", 0.5), ("b", -1), ("c", 2)]),
        ("(a[b)c]", [("a", 1.1), ("b", 1), ("c", 0.9091)]),
        ("(in)(deed)", [("indeed", 1.1)]),
        (r"\(a\) \[b\] \\(c) \n", [("(a) [b] \\", 1), ("c", 1.1), (r" \n", 1)]),
        ("(16:9 photo) (v:1.2.3)", [("16:9 photo", 1.1), (" ", 1), ("v:1.2.3", 1.1)]),
        ("smile :) ] a:1.3) ( [", [("smile :) ] a:1.3) ( [", 1)]),
        ("((a)", [("(", 1), ("a", 1.1)]),
        ("BREAKFAST, break, OUTBREAK", [("BREAKFAST, break, OUTBREAK", 1)]),
    ],
)
def test_brackets(prompt, expected):
    (passage,) = parse(prompt)
    assert [(text, round(weight, 4)) for text, weight in passage] == expected


def test_a_weight_goes_on_past_a_break():
    assert parse("(a BREAK b:2)") == [[("a ", 2)], [(" b", 2)]]
    assert parse(r"(a) BREAK \(", weighting=False) == [[("(a) ", 1)], [(r" \(", 1)]]


def test_any_text_parses_and_escaping_makes_it_literal():
    rng = random.Random(0)
    for _ in range(2000):
        prompt = "".join(rng.choices(PIECES, k=rng.randrange(20)))
        words = "".join(text for passage in parse(prompt) for text, _ in passage)
        assert [c for c in words if c in "a犬"] == [c for c in prompt if c in "a犬"]
        assert parse(escape(prompt)) == parse(prompt, weighting=False)


@pytest.mark.parametrize("unit", ["(", "()", "[(a", ": ", ":1", "[a:", "\\", "(a BREAK"])
def test_the_work_grows_with_the_length(unit):
    def lines_run(repeats):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace

        before, prompt = sys.gettrace(), unit * repeats + ")]" * repeats
        sys.settrace(trace)
        parse(prompt)
        sys.settrace(before)
        return lines

    assert lines_run(1000) < 11 * lines_run(100)


@pytest.mark.parametrize("syntax", ["AND", "<lora:x:1>", "# a comment", "#cat", "#1 in C# too"])
def test_other_syntax_is_noticed(syntax):
    assert unsupported_syntax(f"a (dog:1.2) [cat] and {syntax}\nb") == syntax


@pytest.mark.parametrize(
    ("passages", "lengths"),
    [
        ([""], [0]),
        (["w" * 75], [75]),
        (["w" * 151], [75, 75, 1]),
        (["w" * 55 + "," + "w" * 20], [56, 20]),
        (["w" * 54 + "," + "w" * 21], [75, 1]),
        (["w" * 60 + "," + "w" * 14 + ","], [75, 1]),
        (["w", "", "ww", ""], [1, 0, 2]),
    ],
)
def test_chunks(passages, lengths):
    tokens = [[Token(ord(letter)) for letter in passage] for passage in passages]
    chunks = in_chunks(tokens, 75, ord(","))
    assert list(map(len, chunks)) == lengths
    assert "".join(chr(token.id) for chunk in chunks for token in chunk) == "".join(passages)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("(" * 9000 + "a" + ")" * 9000, "weight beyond"), ("a BREAK " * 201, "chunks")],
    ids=["weight", "chunks"],
)
def test_limits(demo, prompt, message):
    with pytest.raises(InputError, match=message):
        demo.generate(prompt, steps=1)


def test_philox_gives_its_published_answers():
    zeros, ones = (np.full((4, 1), word, np.uint64) for word in (0, 2**32 - 1))
    assert philox(zeros, 0)[:, 0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox(ones, 2**64 - 1)[:, 0].tolist() == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]


def test_cuda_noise(demo):
    # What torch.randn gives on CUDA for seed 0.
    np.testing.assert_allclose(CudaNoise(0, (4,))(), [-0.9247, -0.4253, -2.6438, 0.1452], atol=1e-4)
    noise = CudaNoise(2**40 + 7, (100_000,))
    first, second = noise(), noise()
    assert abs(first.std() - 1) < 0.01 and abs(np.mean(first * second)) < 0.01
    images = [demo.generate("a dog", seed=1, steps=2, rng=rng).image for rng in ("cpu", "cuda")]
    assert images[0] != images[1]
