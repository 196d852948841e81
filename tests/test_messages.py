"""Options in messages, worded for each front end, and the fields of errors and warnings."""

import pickle

import pytest

from ortdiffusion.errors import InputError, about
from ortdiffusion.messages import Message, as_flag, collecting, option, warn, worded
from ortdiffusion.options import check_needs


@pytest.mark.parametrize(
    ("placeholder", "keyword", "flag"),
    [
        (option("mask_blur"), "`mask_blur`", "--mask-blur"),
        (option("hires", 2.0), "`hires=2`", "--hires 2"),
        (option("seed", 2**63), f"`seed={2**63}`", f"--seed {2**63}"),
        (option("provider", "cpu"), '`provider="cpu"`', "--provider cpu"),
        (option("weighting", False), "`weighting=False`", "--no-weighting"),
        (option("fast", True), "`fast=True`", "--fast"),
    ],
)
def test_an_option_is_a_keyword_in_python_and_a_flag_on_the_command_line(
    placeholder, keyword, flag
):
    error = InputError(f"Add {placeholder}.", field="image")
    for copy in (error, pickle.loads(pickle.dumps(error))):
        assert (str(copy), copy.field) == (f"Add {keyword}.", "image")
        assert worded(copy.template, as_flag) == f"Add {flag}."


def test_a_users_text_is_never_taken_for_an_option():
    text = f"--image {{image}} `image` %s {option('image')}"
    assert worded(repr(text), as_flag) == repr(text)


def test_the_innermost_field_is_kept():
    warnings = []
    with pytest.raises(InputError) as raised, collecting(warnings), about("image"):
        warn("Outer.")
        with about("mask"):
            warn("Inner.")
            warn("Its own.", field="mask_blur")
            raise InputError("Unreadable.")
    assert raised.value.field == "mask"
    assert [warning.field for warning in warnings] == ["image", "mask", "mask_blur"]


def test_each_collector_gets_a_warning_once_and_the_log_gets_it_too(caplog):
    outer, inner = [], []
    with collecting(outer):
        with collecting(inner):
            for _ in range(2):
                warn(f"100% of {option('fast')}.", field="fast")
        warn("Later.")
    warn("Nobody's.")
    assert [(w.field, w.message) for w in inner] == [("fast", "100% of `fast`.")]
    assert outer == [*inner, Message("Later.")]
    assert caplog.messages == ["100% of `fast`."] * 2 + ["Later.", "Nobody's."]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"strength": 0.0}, "`strength` needs an image to start from. Add `image`."),
        ({"mask_blur": 2, "image": "a"}, "needs a part to repaint. Add `mask` or `outpaint`."),
        ({"hires_steps": 2}, "`hires_steps` needs a second pass. Add `hires=2`."),
        ({"ip_image": ("a",), "ip_adapter": ()}, "Add `ip_adapter`."),
    ],
)
def test_an_option_without_what_it_needs_is_refused(fields, message):
    with pytest.raises(InputError) as raised:
        check_needs(fields)
    assert str(raised.value).endswith(message) and raised.value.field == next(iter(fields))
