"""torch's pickled files, read without torch: what they hold, and what they mustn't do."""

import collections
import io
import os
import pickle
import random
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from ortdiffusion.errors import InputError
from ortdiffusion.weights import TensorFile
from tests.support.fuzzing import mutated
from tests.support.processes import linux_only, run_with_little_memory

VALUES = np.arange(128, dtype=np.float32) / 128


def read(path):
    return TensorFile(str(path), "LoRA", 10**9).read()


def plain(value):
    return pickle.dumps(value, 2)[2:-1]


def tensor(shape=(2, 64), strides=(64, 1), offset=0, count=128):
    """The instructions that `torch.save` writes for a tensor in the storage "0"."""
    storage = b"(%bctorch\nFloatStorage\n%b%b%btQ" % (*map(plain, ("storage", "0", "cpu", count)),)
    place = b"".join(map(plain, (offset, shape, strides)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(%b%b\x89}tR" % (storage, place)


def named(key, value):
    return b"}%b%bs" % (plain(key), value)


def archive(program, data=None, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as file:
        file.writestr(zipfile.ZipInfo("a/data.pkl"), b"\x80\2%b." % program, method)
        file.writestr(zipfile.ZipInfo("a/data/0"), data or VALUES.tobytes(), method)
    return buffer.getvalue()


def legacy(program, order=None):
    head = map(plain, (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    pickles = b"".join(b"\x80\2%b." % each for each in (*head, program, order or plain(["0"])))
    return pickles + struct.pack("<q", len(VALUES)) + VALUES.tobytes()


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_what_torch_saves(is_zip, protocol):
    torch = pytest.importorskip("torch")
    whole = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    tensors = {"whole": whole, "turned": whole.T, "some": whole[1::2, 3:], "one": whole[2, 2]}
    tensors |= {"none": whole[:0], "spread": whole[0].expand(3, 8), "long": torch.tensor([265])}
    kinds = ["float64", "float16", "bfloat16", *["float8_e4m3fn", "float8_e5m2"] * is_zip]
    tensors |= {kind: whole.to(getattr(torch, kind)) for kind in kinds}
    notes = {"step": 500, "loss": np.float64(0.1), "seen": {1, 2}, "raw": b"\xff", (1, 2): [None]}
    inner = collections.OrderedDict(own=torch.nn.Parameter(whole))
    first = torch.nn.ParameterDict({"*": torch.nn.Parameter(whole)})
    options = {"_use_new_zipfile_serialization": is_zip, "pickle_protocol": protocol}
    torch.save(tensors | notes | {"inner": inner, "first": first}, "a.safetensors", **options)
    expected = tensors | {"inner.own": whole, "first.*": whole}
    found = read("a.safetensors")
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert np.array_equal(found[name], values.float().numpy()), name


@pytest.mark.parametrize("layout", [archive, legacy])
def test_the_web_uis_embedding_goes_by_its_files_name(demo, layout):
    tokens = plain("string_to_token") + named("*", tensor((), ())) + b"s"
    Path("zorp.pt").write_bytes(layout(named("string_to_param", named("*", tensor())) + tokens))
    save_file({"zorp": VALUES.reshape(2, 64)}, "twin.safetensors")
    pickled, twin, none = (
        demo.encode("a zorp", embedding=file)["prompt_embeds"].tolist()
        for file in ("zorp.pt", "twin.safetensors", None)
    )
    assert pickled == twin != none


def test_a_file_from_python_2_with_a_part_of_a_storage():
    part = tensor((2, 4), (4, 1), offset=1).replace(b"tQ", plain(("1", 16, 32)) + b"tQ")
    pairs = b"]](U\1a%bea" % part
    Path("a.pt").write_bytes(legacy(b"ccollections\nOrderedDict\n%b\x85R" % pairs))
    assert np.array_equal(read("a.pt")["a"], VALUES[17:25].reshape(2, 4))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("layout", [archive, legacy])
@pytest.mark.parametrize(
    "program",
    [
        plain({"a": MakesAFolder()}),
        pickle.dumps(MakesAFolder(), 4)[2:-1],
        b"(S'made'\nios\nmkdir\n",
        b"ctorch.storage\n_load_from_bytes\n",
        b"\x82\1",
    ],
    ids=["reduce", "protocol 4", "inst", "nested load", "extension"],
)
def test_code_is_refused_and_never_run(layout, program):
    Path("a.pt").write_bytes(layout(program))
    with pytest.raises(InputError, match=r"LoRA a\.pt: it (names|uses) .* could run code"):
        read("a.pt")
    assert not Path("made").exists()


@linux_only
def test_files_past_the_limits_are_refused_in_little_memory():
    deflated, listing = zipfile.ZIP_DEFLATED, bytearray(archive(b"}"))
    listing[-22:] = bytes(2 * 10**7) + listing[-22:-10] + struct.pack("<IIH", 2 * 10**7, 0, 0)
    doubling = b")q\0" + b"h\0h\0\x86q\0" * 200
    pairs = b"ccollections\nOrderedDict\nq\0](NN\x86q\1%be\x85q\2" % (b"h\1" * 10**4)
    refilling = pairs + b"h\0h\2R" * 10**5
    files = {
        "over 8 times its size": [
            archive(named("a", tensor(count=2**25)), bytes(2**27), deflated),
            archive(named("a", tensor((2**20, 2**19), (0, 0)))),
        ],
        "index has over 4,000,000 bytes": [archive(b"N" * 2**25, method=deflated), listing],
        "over 500,000 instructions": [
            archive(b"N" + b"\x85" * 10**6),
            archive(b"}" * 10**6),
            archive(refilling),
        ],
        "index is damaged": [archive(b"}r\xff\xff\xff\x7f"), legacy(b"}", doubling)],
        "reaches past its data": [archive(named("a", tensor(strides=(2**39, 1))))],
        "shape is damaged": [archive(named("a", tensor(strides=(-64, 1), offset=64)))],
        "cut short": [legacy(named("a", tensor(count=2**39)))],
        "nest over 8 deep": [archive(b"}K\0" * 10**5 + b"}" + b"s" * 10**5)],
        "but only": [legacy(b"\x8d" + struct.pack("<Q", 2**60))],
        "holds no LoRA": [archive(b"}" + doubling + b"Ns"), archive(b"}q\0K\0h\0s")],
    }
    cases = [(message, content) for message, each in files.items() for content in each]
    for number, (_, content) in enumerate(cases):
        Path(f"{number}.pt").write_bytes(content)
    script = f"for n in range({len(cases)}): attempt(lambda: pipe.encode('a', lora=f'{{n}}.pt'))"
    for (message, _), line in zip(cases, run_with_little_memory(script), strict=True):
        assert line.startswith("InputError") and message in line


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("layout", [archive, legacy])
def test_a_damaged_file_gives_finite_tensors_or_our_error(layout):
    rng, outcomes = random.Random(0), collections.Counter()
    program = named("a", named("b", tensor())) + plain("c") + tensor((4,), (2,), 3) + b"s"
    for turn in range(1500):
        content = layout(mutated(program, rng)) if turn % 2 else mutated(layout(program), rng)
        Path("a.pt").write_bytes(content)
        try:
            tensors = read("a.pt").values()
            assert all(each.dtype == np.float32 and np.isfinite(each).all() for each in tensors)
            outcomes["read"] += 1
        except InputError as error:
            assert "a.pt" in str(error)
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 10
