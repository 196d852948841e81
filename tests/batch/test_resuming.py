"""A row counts as done only if its images are whole, and drawn from what its files hold now."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ortdiffusion import Pipeline, Result, model_info
from ortdiffusion.batch import Summary, run_batch
from ortdiffusion.batch.jobs import digest
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.manifest import FileRecord
from tests.support.paths import SUNSET, read_json
from tests.support.processes import images, results

pytestmark = pytest.mark.slow

QUICK = {"steps": 2, "width": 64, "height": 64}
FOLDERS = {"lora_folder": "loras", "embedding_folder": "words"}


def batch(rows="prompt\na dog\n", model="demo", output="out", **options):
    Path("a.csv").write_text(rows)
    return run_batch("a.csv", output, model, defaults=QUICK, provider="cpu", **FOLDERS | options)


def write_lora(path="loras/a.safetensors", scale=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: values * scale for name, values in load_file(SUNSET).items()}, path)


def write_embedding(name, value):
    Path("words").mkdir(exist_ok=True)
    vector = np.linspace([-value], [value], 64, axis=1, dtype=np.float32)
    save_file({"emb_params": vector}, f"words/{name}.safetensors")


def flip_a_late_bit(path):
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("place", ["images", "superseded"])
def test_an_image_that_is_empty_or_cut_short_is_drawn_again(place):
    rows = "prompt\n" + "a dog\n" * 5
    batch(rows)
    whole = images("out")
    if place == "superseded":
        batch("prompt\na cat\n")
    *damaged, extended = whole
    for name, length in zip(damaged, (0, 20, 500, -20), strict=True):
        Path("out", place, name).write_bytes(whole[name][:length])
    Path("out", place, extended).write_bytes(whole[extended] + b"a note")
    assert batch(rows) == Summary(4, 1, {})
    assert images("out") == whole | {extended: whole[extended] + b"a note"}


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        ("recipe.latents.scale", [0.5]),
        ("recipe.training.steps_offset", 7),
        ("recipe.conditioning.zero_absent_negative", True),
        ("recipe.defaults.guidance", 2.5),
        ("parts.text_encoder.tokenization.pad_id", 0),
        ("parts.text_encoder.tokenization.prefix", "a cat and "),
        ("parts.vae_decoder.scaled_latents", True),
    ],
)
def test_a_changed_manifest_draws_again_until_it_is_changed_back(demo_copy, keys, value):
    batch(model=demo_copy)
    first, path = images("out"), demo_copy / "ortdiffusion.json"
    original = path.read_bytes()
    place = manifest = read_json(path)
    *way, last = keys.split(".")
    for key in way:
        place = place[key]
    place[last] = value
    path.write_text(json.dumps(manifest))
    assert [batch(model=demo_copy).drawn for _ in range(2)] == [1, 0]
    path.write_bytes(original)
    assert batch(model=demo_copy).drawn == 0 and images("out") == first


def test_weights_that_were_swapped_under_their_manifest_draw_again(demo_copy):
    batch(model=demo_copy)
    before = (weights := demo_copy / "vae_decoder/model.onnx.data").stat()
    flip_a_late_bit(weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [batch(model=demo_copy).drawn for _ in range(2)] == [1, 0]


def test_what_changes_no_pixel_draws_nothing(demo_copy):
    batch()
    path = demo_copy / "ortdiffusion.json"
    path.write_text(json.dumps(read_json(path) | {"created": "2030", "description": "Mine"}))
    shutil.rmtree(demo_copy / "vae_encoder")
    (demo_copy / "validation.png").unlink()
    assert batch(model=demo_copy) == Summary(0, 1, {})


def test_the_demos_details_stay_so_that_its_batches_resume():
    batch()
    assert list(read_json(Path("out/.models.json"))["first_seen"].values()) == ["b084948c92d2c0d5"]


def test_rows_with_adapters_keep_their_released_names():
    write_lora()
    write_embedding("zorp", 1)
    lora, word = (FileRecord.of(next(Path(each).iterdir())).sha256 for each in FOLDERS.values())
    prompt = "zorp <lora:a:0.5> <lyco:A:0.25>"
    batch(f"prompt,seed,embedding\n{prompt},1,words/zorp.safetensors\n")
    options = {"prompt": prompt, "seed": 1, "embedding": [word], **QUICK}
    key = digest([[model_info("demo").fingerprint], [options, [lora, lora], ["zorp"]]])
    assert list(images("out")) == [f"zorp-lora-a-0-5-lyco-a-0-25-{key.hex()}.png"]


def test_an_embedding_that_is_found_by_name_counts():
    rows = "prompt,negative\na zorp,\na dog,Zorp\na cat,\n"
    batch(rows)
    pictures = [set(images("out").values())]
    for value in (1, -1):
        write_embedding("zorp", value)
        assert batch(rows) == Summary(2, 1, {})
        pictures.append(set(images("out").values()))
    assert len(set.union(*pictures)) == 7
    write_embedding("unused", 1)
    assert batch(rows).drawn == 0


def test_a_peft_folders_weights_and_config_count():
    rows = "prompt,lora\na dog,loras/mine\na cat <lora:mine>,\n"
    for scale, alpha, drawn in ((1, 4, 2), (1, 4, 0), (1, 8, 2), (2, 8, 2)):
        write_lora("loras/mine/adapter_model.safetensors", scale)
        Path("loras/mine/adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
        assert batch(rows) == Summary(drawn, 2 - drawn, {})


@pytest.mark.parametrize("cells", ["a dog <lora:a>,", "a dog,loras/a.safetensors"])
@pytest.mark.parametrize("while_drawing", [False, True])
def test_a_lora_that_is_overwritten_during_the_run(cells, while_drawing):
    def overwrite(done, total=None):
        if done == 1:
            write_lora(scale=2)

    def check(image):
        seen.append(image)
        overwrite(len(seen) - 1 if while_drawing else 0)
        return False

    rows, seen = "prompt,lora\n" + f"{cells}\n" * 3, []
    write_lora()
    progress = {} if while_drawing else {"progress": overwrite}
    summary = batch(rows, safety_filter=check, **progress)
    assert list(summary.failures) == [3, 4] and "changed while" in summary.failures[3]
    for scale, drawn in ((1, 2), (2, 3)):
        write_lora(scale=scale)
        assert batch(rows, safety_filter=lambda image: False).drawn == drawn
        batch(rows, output=f"fresh-{scale}", safety_filter=lambda image: False)
        assert images("out") == images(f"fresh-{scale}")


def test_a_model_that_changes_during_the_run_stops_it(demo_copy):
    def change(done, total):
        if done == 1:
            (demo_copy / "unet/model.onnx.data").touch()  # which changes nothing
        if done == 2:
            flip_a_late_bit(demo_copy / "tokenizer/tokenizer.json")

    with pytest.raises(ModelError, match=r"tokenizer\.json has changed since the batch began"):
        batch("prompt\n" + "a dog\n" * 3, demo_copy, progress=change)
    assert [row["status"] for row in results("out")] == ["done", "done", "pending"]


def test_an_unexpected_error_fails_only_its_row(monkeypatch):
    def fail_on_cats(pipeline, requests):
        requests = list(requests)
        if any("cat" in request.prompt for request in requests):
            raise KeyError("whiskers")
        return generate_many(pipeline, requests)

    generate_many = Pipeline.generate_many
    monkeypatch.setattr(Pipeline, "generate_many", fail_on_cats)
    summary = batch("prompt\na dog\na cat\na fox\n", low_memory=True)
    assert summary.drawn == 2 and "KeyError: 'whiskers'" in summary.failures[3]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_a_rows_finished_images_are_kept_and_only_the_others_are_generated(fault, demo):
    def check(image):
        seen.append(image)
        if len(seen) == 3:
            raise fault
        return False

    rows, seen = "prompt,seed,count\na dog,7,4\n", []
    with suppress(KeyboardInterrupt):
        assert list(batch(rows, safety_filter=check).failures) == [2]
    assert len(images("out")) == 2
    assert batch(rows, safety_filter=check) == Summary(1, 0, {}) and len(seen) == 5
    whole = demo.generate("a dog", seed=7, count=4, **QUICK)
    drawn = [Path("out", name).read_bytes() for name in results("out")[0]["images"]]
    assert drawn == [whole.to_bytes(index=n) for n in range(4)]


def test_a_fault_of_the_model_keeps_the_rest_of_its_group(monkeypatch):
    def fail_on_the_first(pipeline, requests):
        return [ModelError("A graph is damaged."), *generate_many(pipeline, requests)[1:]]

    generate_many = Pipeline.generate_many
    monkeypatch.setattr(Pipeline, "generate_many", fail_on_the_first)
    with pytest.raises(ModelError):
        batch("prompt\na dog\na cat\na fox\n", low_memory=True)
    assert [row["status"] for row in results("out")] == ["pending", "done", "done"]


def test_an_interrupt_while_a_group_is_saved_loses_none_of_it(monkeypatch):
    def interrupt(result, *arguments):
        monkeypatch.setattr(Result, "save", save)
        raise KeyboardInterrupt

    save = Result.save
    monkeypatch.setattr(Result, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        batch("prompt\na dog\na cat\n", low_memory=True)
    assert batch("prompt\na dog\na cat\n") == Summary(0, 2, {})


@pytest.mark.parametrize("place", ["images", "superseded"])
def test_an_earlier_image_that_a_row_reads_stays_where_it_is(place):
    batch()
    ((name, content),) = images("out").items()
    if place == "superseded":
        batch("prompt\na cat\n")
    source = Path("out", place, name)
    assert batch(f"prompt,image,width\na fox,{source},65\n").failures
    rows = f"prompt,image\na fox,{source}\n"
    for more, summary in (("", (1, 0)), ("a dog,\n", (0, 2)), ("", (0, 1))):
        assert batch(rows + more) == Summary(*summary, {})
        assert source.read_bytes() == content


def test_a_second_batch_is_refused_before_it_reads_a_row():
    Path("out").mkdir()
    with filelock.FileLock("out/.lock"), pytest.raises(InputError, match="Another batch"):
        batch("no header at all")


def test_a_default_seed_of_minus_one_is_taken_from_the_prompt():
    batch()
    defaults = {"size": "64x64", "num_inference_steps": 2, "seed": -1}
    assert run_batch("a.csv", "out", "demo", defaults=defaults) == Summary(0, 1, {})
