"""LoRAs and embeddings that a prompt calls up by name."""

import os
import shutil
import tarfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ortdiffusion import Pipeline, Request, named_files
from ortdiffusion.errors import InputError
from ortdiffusion.files import companions
from ortdiffusion.interop.prompts import Tag, take_tags
from ortdiffusion.runtime.library import DEMO_FOLDER, adapter_files
from tests.support.loras import random_factors, write_kohya, write_peft
from tests.support.paths import FIXTURES, SUNSET
from tests.support.processes import linux_only

QUICK = {"seed": 1, "steps": 1, "width": 64, "height": 64}
FOLDERS = {"lora_folder": "loras", "embedding_folder": "embeddings"}


def vectors(seed=0, width=64):
    return np.random.default_rng(seed).standard_normal((2, width), np.float32)


def write_embedding(path, seed=0, width=64, key="emb_params"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({key: vectors(seed, width)}, path)
    return Path(path).absolute()


@pytest.fixture
def pipe():
    for folder in FOLDERS.values():
        Path(folder).mkdir()
    with Pipeline("demo", provider="cpu", **FOLDERS) as pipeline:
        yield pipeline


def embeds(pipe, prompt, **options):
    return pipe.encode(prompt, **options)["prompt_embeds"].tolist()


def with_zorp(demo, prompt, seed=0):
    return embeds(demo, prompt, embedding=write_embedding("given/zorp.safetensors", seed))


def test_an_embedding_is_found_in_the_negative_prompt(pipe, demo, caplog):
    file = write_embedding("embeddings/negative/EasyZorp.safetensors")
    write_embedding("embeddings/easy.safetensors", 1)
    request = Request("a dog", negative="blur, (easyzorp:1.2)", **QUICK)
    assert pipe.generate(request).image == demo.generate(request, embedding=file).image
    assert pipe.generate(request).image != demo.generate(request).image
    assert named_files(request, **FOLDERS) == [file] and not caplog.text


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("My Style (1)", "My Style (1)"),
        ("My Style (1)", r"my  style \(1\)"),
        ("[v2] ink", "[V2] ink"),
        ("bad-hands-5", "bad-hands-5"),
        ("style.v1.5", "style.v1.5"),
        (unicodedata.normalize("NFD", "café"), "CAFÉ"),
        ("café (é)", unicodedata.normalize("NFD", "café (é)")),
    ],
)
def test_names_as_people_have_them(pipe, demo, name, written):
    file = write_embedding(f"embeddings/{name}.safetensors")
    write_embedding("embeddings/bad-hands.safetensors", 1)
    for prompt in ("a {} dog", "a ({}:1.3), [dog]"):
        expected = with_zorp(demo, prompt.format("zorp"))
        assert embeds(pipe, prompt.format(written)) == expected
        assert embeds(demo, prompt.format(written), embedding=file) == expected
    assert embeds(pipe, f"a {written}", weighting=False) == with_zorp(demo, "a zorp")
    assert named_files(Request(f"a [{written}:dog:0.5]"), **FOLDERS) == [file]


def test_a_name_counts_only_as_a_whole_word_outside_tags(pipe, demo):
    write_embedding("embeddings/sunset.safetensors")
    shutil.copy(SUNSET, "loras")
    prompt = "sunsets <lora:sunset:0>"
    assert named_files(Request(prompt), **FOLDERS) == [Path("loras", SUNSET.name).absolute()]
    assert embeds(pipe, prompt) == embeds(demo, "sunsets")


def test_diffusers_file_goes_by_its_own_name_and_a_given_one_wins(pipe, demo):
    write_embedding("embeddings/zorp.safetensors", 1, key="<other>")
    assert embeds(pipe, "a zorp") == with_zorp(demo, "a zorp", 1)
    assert with_zorp(pipe, "a zorp", 2) == with_zorp(demo, "a zorp", 2)
    write_embedding("embeddings/zorp.safetensors", 3)
    assert embeds(pipe, "a zorp") == with_zorp(demo, "a zorp", 3)


def test_one_that_does_not_suit_leaves_its_name_a_word(pipe, demo, caplog):
    write_embedding("embeddings/sdxl/zorp.safetensors", width=1280)
    Path("embeddings/dog.pt").write_bytes(b"<html>")
    assert embeds(pipe, "a zorp dog") == embeds(demo, "a zorp dog")
    assert "'zorp' is read as plain words. zorp.safetensors doesn't fit" in caplog.text
    assert "'dog' is read as plain words. Can't read the embedding dog.pt" in caplog.text

    caplog.clear()
    for folder in ("demo", "copy"):
        write_embedding(f"embeddings/{folder}/zorp.safetensors")
    assert embeds(pipe, "a zorp") == with_zorp(demo, "a zorp") and not caplog.text
    write_embedding("embeddings/copy/zorp.safetensors", 1)
    with pytest.raises(InputError, match=r"such as copy/zorp\.safetensors and demo/zorp"):
        pipe.encode("a zorp")


@pytest.mark.parametrize("key", ["string_to_param.*", "emb_params", "clip_l"])
def test_a_loras_own_embedding_comes_and_goes_with_it(pipe, demo, key):
    lora = write_kohya("plain.safetensors", random_factors(DEMO_FOLDER, "^unet.conv_in"))
    save_file(load_file(lora) | {f"bundle_emb.Zorp.{key}": vectors()}, "loras/both.safetensors")
    assert embeds(pipe, "a zorp <lora:both:0.5>") == with_zorp(demo, "a zorp")
    for prompt in ("a zorp", "a zorp <lora:both:0>"):
        assert embeds(pipe, prompt) == embeds(demo, "a zorp")
    write_embedding("embeddings/zorp.safetensors", 1)
    assert embeds(pipe, "a zorp <lora:both>") == with_zorp(demo, "a zorp", 1)


def test_a_lora_outlives_an_embedding_of_an_unknown_layout(pipe, caplog):
    lora = write_kohya("plain.safetensors", random_factors(DEMO_FOLDER, "^text_encoder"))
    save_file(load_file(lora) | {"bundle_emb.zorp.new": vectors()}, "loras/both.safetensors")
    assert embeds(pipe, "a zorp <lora:both>") == embeds(pipe, "a zorp", lora=lora)
    assert "embeddings are left out" in caplog.text


def test_an_export_that_takes_no_embedding_reads_a_found_name_as_words(caplog):
    with tarfile.open(FIXTURES / "optimum.tar.xz") as archive:
        archive.extractall(filter="data")
    folder = next(Path().rglob("sdxl"))
    with Pipeline(folder, provider="cpu", **FOLDERS) as pipe:
        before = embeds(pipe, "a zorp")
        Path("embeddings").mkdir()
        both = {key: vectors(width=32) for key in ("clip_l", "clip_g")}
        save_file(both, "embeddings/zorp.safetensors")
        assert embeds(pipe, "a zorp") == before
    assert "'zorp' is read as plain words" in caplog.text and "can't take" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("te=0.5", (0.5, 0.5)),
        ("unet=0.8", (0.8, 1)),
        ("0.1:0.2:te=0.5:unet=0.8", (0.8, 0.5)),
        ("dyn=4:0.3", (0.3, 0.3, 4)),
        ("1:0.8:4", (0.8, 1, 4)),
        ("0.8:lbw=ALL", (0.8, 0.8)),
        ("1:1:lbw=1,0,1:stop=10", (1, 1, None, ("lbw=1,0,1", "stop=10"))),
    ],
)
def test_a_tags_arguments_are_the_web_uis(arguments, expected):
    assert take_tags(f"a <lora:ink:{arguments}>") == ("a", [Tag("ink", *expected)])


@pytest.mark.parametrize("arguments", ["te=", "1:1:0", "1:1:1.5", "1:1:4:1", "unet=1e9", "MIDD"])
def test_a_tags_faulty_arguments(arguments):
    with pytest.raises(InputError):
        take_tags(f"<lora:ink:{arguments}>")


def test_a_tags_rank_cuts_the_factors_and_other_arguments_warn(pipe, caplog):
    factors = random_factors(DEMO_FOLDER, "^text_encoder", rank=4)
    write_kohya("loras/ink.safetensors", factors, alpha=2)
    cut = {key: (down[:3], up[:, :3] / 2) for key, (down, up) in factors.items()}
    expected = embeds(pipe, "a", lora=write_peft("cut.safetensors", cut))
    assert embeds(pipe, "a <lora:ink:1:1:3:lbw=MIDD>") == expected != embeds(pipe, "a <lora:ink>")
    assert "'lbw=MIDD' has no effect in the tag of 'ink'" in caplog.text


def test_aliases_suffixes_and_pefts_folders():
    for name, alias in {"ink_v2": "Inkwash", "a": "last", "b": "last", "c": "a"}.items():
        write_peft(f"{name}.safetensors", {}, {"ss_output_name": alias})
    Path("peft").mkdir()
    weights, config = Path("peft/adapter_model.bin"), Path("peft/adapter_config.json")
    for path in (weights, config, Path("old.pt"), Path("a.pt"), Path("._old.safetensors")):
        path.touch()
    names = {"inkwash": "ink_v2.safetensors", "a": "a.safetensors", "a.pt": "a.pt"}
    for name, file in (names | {"OLD": "old.pt", "peft": "peft"}).items():
        assert adapter_files.Library(Path()).find(name, "LoRA") == Path(file)
    with pytest.raises(InputError, match=r"2 files .* such as a\.safetensors and b\.safetensors"):
        adapter_files.Library(Path()).find("last", "LoRA")
    assert named_files(Request("<lora:peft>"), lora_folder=".") == [weights.absolute()]
    assert (companions(weights), companions("peft")) == ([config], [weights, config])
    assert companions("old.pt") == []


@linux_only
def test_linked_folders_and_their_loops():
    for folder in ("loras", "elsewhere"):
        Path(folder).mkdir()
    Path("elsewhere", unicodedata.normalize("NFD", "été [v2].safetensors")).touch()
    links = {"loras/one": "elsewhere", "loras/two": "elsewhere", "elsewhere/back": "loras"}
    for link, target in (links | {"loras/self": "loras/self", "loras/gone.pt": "gone"}).items():
        Path(link).symlink_to(Path(target).absolute())
    (found,) = named_files(Request("<lora:été [v2]:1>"), **FOLDERS)
    assert found.parent.name == "one"


def test_a_folder_with_too_many_entries_is_refused(monkeypatch):
    monkeypatch.setattr(adapter_files, "MAX_ENTRIES", 2)
    for name in "abc":
        Path(name).touch()
    with pytest.raises(InputError, match="over 2 files"):
        adapter_files.Library(Path()).find("a", "LoRA")


def test_many_requests_share_a_listing_until_the_folder_changes(monkeypatch):
    first, listed = write_embedding("embeddings/zorp.safetensors"), []
    os.utime("embeddings", (0, 0))
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    monkeypatch.setattr(adapter_files, "_REUSE", float("inf"))
    for _ in range(100):
        assert named_files(Request("zorp blip"), **FOLDERS) == [first]
    assert len(listed) == 1
    second = write_embedding("embeddings/blip.safetensors")
    assert named_files(Request("zorp blip"), **FOLDERS) == [first, second]
