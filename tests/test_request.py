"""The fields that can name a file are marked, since the server refuses only those."""

import dataclasses

import pytest

from ortdiffusion import Request
from ortdiffusion.errors import InputError
from ortdiffusion.options import FILE_FIELDS
from ortdiffusion.request import plain_fields

FIELDS = [f for f in dataclasses.fields(Request) if f.name not in ("prompt", "negative")]


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.name)
def test_a_field_takes_a_path_only_if_it_is_marked(field):
    for value in ("/private/a.png", ["/private/a.png"]):
        try:
            request = Request("a dog", **{field.name: value})
        except InputError:
            continue
        assert field.name in FILE_FIELDS
        assert "a.png" in (stored := str(plain_fields(request))) and "private" not in stored
        return
    assert field.name not in FILE_FIELDS
