"""The wire format: what is written is read back, and damage never leads outside a message."""

import collections
import random
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion.errors import ModelError
from ortdiffusion.onnxgraph.protobuf import Message, field
from ortdiffusion.runtime.adapters.branches import sizes_of
from ortdiffusion.runtime.adapters.changes import Change, Factors
from ortdiffusion.runtime.adapters.splice import with_branches
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.fuzzing import mutated


def random_fields(rng, depth=0):
    def value():
        if depth < 3 and rng.random() < 0.3:
            return random_fields(rng, depth + 1)
        return rng.choice([rng.getrandbits(rng.randint(1, 64)), "é" * rng.randrange(70)])

    return [(rng.randint(1, 2 ** rng.randint(1, 28)), value()) for _ in range(rng.randrange(6))]


def encoded(fields):
    return b"".join(field(n, encoded(v) if isinstance(v, list) else v) for n, v in fields)


def decoded(message, like):
    readers = {int: Message.integer, str: Message.text}
    return [
        (each.number, decoded(each.value, v) if type(v) is list else readers[type(v)](each.value))
        for each, (_, v) in zip(message.fields(), like, strict=True)
    ]


def test_what_is_written_is_read_back():
    rng = random.Random(0)
    for _ in range(500):
        fields = random_fields(rng)
        assert decoded(Message.of(encoded(fields)), fields) == fields


def test_damaged_bytes_are_refused_or_split_into_fields_without_loss():
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(3000):
        data = mutated(encoded(random_fields(rng)), rng)
        try:
            fields = list(Message(b"\xff" + data + b"\0" * 16, 1, 1 + len(data)).fields())
        except ValueError:
            outcomes["refused"] += 1
        else:
            assert b"".join(each.encoded() for each in fields) == data
            outcomes["read"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 100


@pytest.mark.parametrize("data", [b"\0\0", b"\x0b\0", b"\x0c\0", b"\x0e\0", b"\x0f\0"])
def test_a_field_0_or_an_unknown_wire_type_is_refused(data):
    """A file of zeros, as a failed download leaves, would be a field for every two bytes."""
    with pytest.raises(ValueError, match="damaged"):
        list(Message.of(data).fields())


def test_a_number_ends_where_its_message_does():
    with pytest.raises(ValueError, match="cut short"):
        Message(b"\x80\1", 0, 1).integer()


def test_a_damaged_graph_takes_its_branches_or_gives_our_error():
    rng, outcomes, path = random.Random(0), collections.Counter(), Path("stage.onnx")
    whole = (DEMO_FOLDER / "unet" / "stage.time.onnx").read_bytes()
    change = Change((Factors(np.ones((1, 1)), np.ones((1, 1))),), input_growth=np.ones(1))
    for _ in range(1000):
        path.write_bytes(mutated(whole, rng))
        try:
            with_branches(path, sizes_of("time_embedding.linear_1", change, fixed=False))
            outcomes["read"] += 1
        except ModelError as error:
            assert str(path) in str(error)
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 50
