"""One reader: each kind of file gives the same tensors as an adapter and as a checkpoint."""

import argparse
import collections
import random
import struct
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion.errors import InputError, ModelError, SetupError
from ortdiffusion.runtime.library import DEMO_FOLDER
from ortdiffusion.weights import TensorFile
from tests.support.fuzzing import mutated
from tests.support.loras import random_factors, write_peft

torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402

from ortdiffusion.export.sources.checkpoint import Checkpoint  # noqa: E402
from tests.support.single_files import write_gguf  # noqa: E402

WHOLE = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
PLAIN = {f"{kind}.weight": WHOLE.to(getattr(torch, kind)) for kind in ("float16", "bfloat16")}
PLAIN |= {"whole.weight": WHOLE, "whole.alpha": torch.tensor(4), "none.weight": torch.ones(0, 3)}
FP8 = {"fp8.weight": WHOLE.to(torch.float8_e4m3fn), "fnuz.weight": WHOLE.to(torch.float8_e5m2fnuz)}
SHARED = {"turned.weight": WHOLE.T, "some.weight": WHOLE[1::2, 3:], "one.weight": WHOLE[2, 2]}
TRAINING = {
    "arguments": argparse.Namespace(rate=0.1, folder=Path("logs"), sizes=[np.arange(2)]),
    "milestones": collections.Counter([3]),
    "seen": collections.defaultdict(list, a=[1j, bytearray(b"a")]),
}


def as_adapter(path):
    return TensorFile(str(path), "LoRA", 10**9).read()


def as_checkpoint(path):
    return {k: t.read().numpy() for k, t in Checkpoint.open(path, [Path(path)]).tensors.items()}


def write_safetensors(path):
    save_file(PLAIN | FP8, path)
    return PLAIN | FP8


def write_pickle(path, is_zip=True, extras=TRAINING):
    marked = WHOLE.clone()
    marked.note = "an attribute"
    tensors = PLAIN | SHARED | (FP8 if is_zip else {}) | {"marked.weight": marked}
    torch.save(tensors | extras, path, _use_new_zipfile_serialization=is_zip)
    return tensors


def repack(path, method=zipfile.ZIP_STORED, change=lambda name, data: data):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


def write_deflated(path):
    tensors = write_pickle(path)
    repack(path, zipfile.ZIP_DEFLATED)
    return tensors


def write_big_endian(path):
    def swapped(name, data):
        if "/data/" in name:
            return np.frombuffer(data, np.float32).byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    torch.save(SHARED, path)
    repack(path, change=swapped)
    return SHARED


def write_without_checksums(path):
    torch.serialization.set_crc32_options(False)
    try:
        return write_pickle(path)
    finally:
        torch.serialization.set_crc32_options(True)


def write_blocks(path):
    shapes = [(4, 64), (4, 4, 16), (8, 32), (2, 128), (16, 16)]  # one for each of its types
    return write_gguf(path, {f"{n}.weight": WHOLE[:4].reshape(s) for n, s in enumerate(shapes)})


@pytest.mark.parametrize(
    "write",
    [
        write_safetensors,
        write_pickle,
        pytest.param(partial(write_pickle, is_zip=False), id="legacy"),
        write_deflated,
        write_big_endian,
        write_without_checksums,
        write_blocks,
    ],
)
def test_a_file_reads_the_same_as_a_lora_and_as_a_checkpoint(write):
    expected = {name: values.float().numpy() for name, values in write("a.sft").items()}
    np.testing.assert_equal(as_adapter("a.sft"), expected)
    np.testing.assert_equal(as_checkpoint("a.sft"), expected)
    for name, tensor in Checkpoint.open("a", [Path("a.sft")]).tensors.items():
        assert tensor.shape == expected[name].shape
        assert np.array_equal(tensor.read_rows(slice(1, 3)), np.atleast_1d(expected[name])[1:3])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_may_have_more_beside_its_weights_than_an_adapter(is_zip):
    settings = {}
    for _ in range(20):
        settings = {"inner": settings}
    others = [WHOLE.to_sparse(), torch.ones(2, device="meta"), torch.ones(2, dtype=torch.cfloat)]
    others += [torch.quantize_per_tensor(WHOLE, 0.1, 0, torch.qint8), torch.nn.Linear(2, 2)]
    content = {"others": others, "settings": settings, "log": "a" * 5 * 10**6, (1, 2): WHOLE}
    torch.save(content | {"state_dict": PLAIN}, "a.ckpt", _use_new_zipfile_serialization=is_zip)
    expected = {name: values.float().numpy() for name, values in PLAIN.items()}
    np.testing.assert_equal(as_checkpoint("a.ckpt"), expected)
    with pytest.raises(InputError, match=r"Can't read the LoRA a\.ckpt"):
        as_adapter("a.ckpt")


def test_a_changed_value_fails_an_adapters_checksum():
    torch.save({"a.weight": WHOLE}, path := Path("a.pt"))
    path.write_bytes(path.read_bytes().replace(WHOLE[0].numpy().tobytes(), bytes(256)))
    with pytest.raises(InputError, match="its data is damaged"):
        as_adapter(path)


def test_a_lora_in_gguf_needs_that_package_and_nothing_else_does(demo, monkeypatch):
    lora = write_peft("a.safetensors", random_factors(DEMO_FOLDER, "^text_encoder"))
    save_file(write_gguf("a.gguf", load_file(lora), ["F16"]), "twin.safetensors")

    def embeds(file):
        return demo.encode("a dog", lora=file)["prompt_embeds"].tolist()

    in_gguf = embeds("a.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert in_gguf == embeds("twin.safetensors") != embeds(None)
    with pytest.raises(SetupError, match=r"a\.gguf is a GGUF file.*pip install gguf"):
        embeds("a.gguf")


def test_a_gguf_header_is_not_believed():
    def header(tensors, fields):
        return b"GGUF" + struct.pack("<IQQQ", 3, tensors, fields, 1) + b"a"

    endless_array = header(0, 1) + struct.pack("<IIQ", 9, 0, 2**60)
    Path("array.gguf").write_bytes(endless_array)
    Path("axes.gguf").write_bytes(header(1, 0) + struct.pack("<I", 10**6) + bytes(8 * 10**6))
    with pytest.raises(ModelError, match="cut short"):
        as_checkpoint("array.gguf")
    with pytest.raises(InputError, match="index has over 125,000 values"):
        as_adapter("axes.gguf")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("write", [write_gguf, lambda path, tensors: save_file(tensors, path)])
def test_a_damaged_header_gives_finite_tensors_or_our_error(write):
    write(path := Path("a.sft"), {"a.weight": WHOLE[:4].reshape(16, 16), "a.bias": WHOLE[5]})
    whole, rng, outcomes = path.read_bytes(), random.Random(0), collections.Counter()
    for _ in range(600):
        path.write_bytes(mutated(whole, rng))
        try:
            assert all(np.isfinite(values).all() for values in as_adapter(path).values())
            outcomes["read"] += 1
        except InputError as error:
            assert "a.sft" in str(error)
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 10
