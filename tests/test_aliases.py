"""Other programs' names, in every place that takes a request."""

import dataclasses
import itertools
import json

import pytest

from ortdiffusion import Request, aliases
from ortdiffusion.errors import InputError
from ortdiffusion.options import FIELDS, OPTIONS, PIPELINE_OPTIONS, option_name
from ortdiffusion.request import as_request
from ortdiffusion.runtime.sampling.samplers import SAMPLERS
from ortdiffusion.runtime.sampling.schedules import SCHEDULES


def test_the_table_covers_all_that_we_have_and_no_name_means_two_things():
    assert aliases.SAMPLERS.keys() == SAMPLERS.keys() and {*aliases.SCHEDULES} == {*SCHEDULES}
    assert {field.name for field in dataclasses.fields(Request)} == FIELDS.keys()
    for name in OPTIONS.keys() - PIPELINE_OPTIONS:
        assert {option_name(each.upper()) for each in (name, *OPTIONS[name].aliases)} == {name}
    for name, others in aliases.SAMPLERS.items():
        assert {aliases.sampler_and_schedule(each) for each in (name, *others)} == {(name, None)}
        in_other_cases = (others[0].upper(), name.title())
        assert {Request("", sampler=each).sampler for each in in_other_cases} == {name}
        for schedule in SCHEDULES:
            assert aliases.sampler_and_schedule(f"{others[0]} {schedule}") == (name, schedule)


@pytest.mark.parametrize(
    ("given", "sampler", "schedule"),
    [
        (" dpm++  2m KARRAS", "dpmpp-2m", "karras"),
        ("DPM++ 3M SDE Exponential", "dpmpp-3m-sde", "exponential"),
        ("k_dpm_2_a_ka", "dpm2-a", "karras"),
        ("dpmpp_2s_ancestral", "dpmpp-2s-a", None),
        ("dpmpp_sde_gpu", "dpmpp-sde", None),
        ("uni_pc", "unipc", None),
        ("dpm++2s_a ays", "dpmpp-2s-a", "ays"),
        ("ddim_trailing", "ddim", "trailing"),
        ("euler_a discrete", "euler-a", "linspace"),
        ("EulerAncestralDiscreteScheduler", "euler-a", None),
        ("DPMSolverSDEScheduler", "dpmpp-sde", None),
        ("kdpm_2_a_k", "dpm2-a", "karras"),
    ],
)
def test_sampler_names(given, sampler, schedule):
    assert Request("", sampler=given) == Request("", sampler=sampler, schedule=schedule)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"Negative prompt": "x", "cfg": 3, "n": 2}, {"negative": "x", "guidance": 3, "count": 2}),
        ({"num_inference_steps": 3, "steps": 3, "seed": -1}, {"steps": 3}),
        ({"size": "64 X 32", "width": 64}, {"width": 64, "height": 32}),
        ({"batch_size": 2, "n_iter": 3}, {"count": 6}),
        ({"scheduler": "ddim"}, {"sampler": "ddim"}),
        ({"scheduler": "DDIM", "sampler": "lms"}, {"sampler": "lms", "schedule": "leading"}),
        ({"scheduler": "SGM Uniform"}, {"schedule": "sgm-uniform"}),
        ({"Schedule type": "Align Your Steps"}, {"schedule": "ays"}),
        ({"scheduler": "Automatic", "randn_source": "NV"}, {"rng": "cuda"}),
    ],
)
def test_option_names(given, expected):
    assert as_request("a", given) == Request("a", **expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cfg": 3, "guidance_scale": 4}, "'cfg' and 'guidance_scale' both set the guidance"),
        ({"size": "64x32", "height": 64}, "both set the height"),
        ({"size": "large"}, "as in 512x768"),
        ({"n_iter": 0}, "from 1 up"),
        ({"seed": -2}, "`seed` must be"),
        ({"sampler": "DPM++ 2M Karras", "schedule": "leading"}, "conflict"),
        ({"sampler": "DPM2 Karras"}, "Unknown sampler 'DPM2 Karras'"),
        ({"sampler": "euler,ddim"}, "is a list"),
        ({"scheduler": "DDIM; Uniform"}, "is a list"),
        ({"positive_prompt": "b"}, "prompt is given twice"),
    ],
)
def test_what_is_unclear_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        as_request("a", given)


@pytest.mark.parametrize("between", [",", ", ", " ", "/", "+", "_", "-"])
def test_two_samplers_are_never_read_as_one(between):
    for pair in itertools.product(aliases.SAMPLERS, repeat=2):
        with pytest.raises(InputError, match="sampler"):
            Request("", sampler=between.join(pair))


def test_a_samplers_own_schedule_replaces_an_earlier_one():
    karras = Request("", sampler="dpmpp-2m", schedule="Karras")
    assert karras == Request("", sampler=" dpm++  2m KARRAS")
    for option in ("sampler", "sampler_name"):
        assert as_request(karras, {option: "Euler Exponential"}).schedule == "exponential"


def test_flags(cli):
    flags = "--cfg-scale 3 --num_inference_steps=2 --size 32x64 --sampling-method euler_a --seed -1"
    more = ("--scheduler", "sgm_uniform", "--negative-prompt", "--cfg", "--no-weighting", "--json")
    request = json.loads(cli("generate", "a dog", *flags.split(), *more)[1])["request"]
    expected = {"guidance": 3, "steps": 2, "width": 32, "height": 64, "sampler": "euler-a"}
    expected |= {"schedule": "sgm-uniform", "negative": "--cfg", "weighting": False}
    assert request == request | expected and request["seed"] >= 0
