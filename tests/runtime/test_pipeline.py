import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ortdiffusion import OrtDiffusionError, Pipeline, Request
from ortdiffusion.errors import GenerationError, InputError, ModelError
from ortdiffusion.runtime import memory
from ortdiffusion.runtime.engine import graph_files, sessions
from tests.support.measures import psnr
from tests.support.runs import rows_of, watch, watch_loaded


def test_a_result_carries_the_settings_that_repeat_it(demo):
    result = demo.generate("Draw a cat", steps=3)
    assert result.request.seed is not None
    assert (result.request.width, result.request.sampler) == (128, "euler")
    assert demo.generate(result.request).image == result.image
    assert result.timings.keys() == {"encode", "denoise", "decode", "total"}


def test_image_i_has_seed_plus_i(demo):
    options = {"steps": 3, "sampler": "euler-a"}
    result = demo.generate("a cat", seed=7, count=2, **options)
    assert result.seeds == [7, 8]
    assert result.images == [demo.generate("a cat", seed=s, **options).image for s in (7, 8)]
    assert result.images[0] != result.images[1]


def test_stream_counts_steps_and_ends_with_the_result(demo):
    steps = list(demo.stream(Request("a cat", steps=3, seed=1, count=2, sampler="heun")))
    assert [(step.index, step.total) for step in steps] == [(i, 6) for i in range(1, 7)]
    assert [step.result is None for step in steps] == [True] * 5 + [False]
    assert steps[0].preview().size == (128, 128)
    assert steps[0].preview() != steps[2].preview()
    assert steps[-1].preview() == steps[-1].result.images[-1]


@pytest.mark.parametrize(
    "more", [{}, {"hires": 2, "sampler": "euler-a"}, {"fast": True, "steps": 10}]
)
def test_a_stream_hands_each_image_over_before_it_starts_the_next(demo, more):
    options = {"steps": 2, "seed": 7, "count": 3, "width": 32, "height": 32} | more
    whole = demo.generate("a cat", **options)
    steps = list(demo.stream("a cat", **options))
    each = len(steps) // 3
    assert [step.index for step in steps if step.finished] == [each, 2 * each, 3 * each]
    finished = [step.finished for step in steps if step.finished]
    assert [one.images for one in finished] == [[image] for image in whole.images]
    assert [one.to_bytes() for one in finished] == [whole.to_bytes(index=n) for n in range(3)]
    assert demo.generate(finished[1].request).images == [whole.images[1]]
    assert steps[-1].result.images == whole.images


def test_a_stream_with_low_memory_encodes_once_and_holds_one_graph(demo):
    options = {"seed": 1, "steps": 2, "count": 2, "image": Image.new("RGB", (32, 32), "red")}
    with Pipeline("demo", provider="cpu", low_memory=True) as pipe:
        runs = watch_loaded(pipe)
        images = [step.finished.image for step in pipe.stream("a dog", **options) if step.finished]
    assert {loaded for _, loaded in runs} == {1}
    order = [part.name for part, _ in itertools.groupby(folder for folder, _ in runs)]
    assert order == ["vae_encoder", "text_encoder", *["unet", "vae_decoder"] * 2]
    assert images == demo.generate("a dog", **options).images


def test_a_flagged_image_is_never_handed_over(demo):
    verdicts = iter([False, True, False, True])
    options = {"steps": 1, "seed": 1, "count": 4, "width": 32, "height": 32}
    steps = list(demo.stream("a dog", safety_filter=lambda image: next(verdicts), **options))
    assert [step.finished and step.finished.seeds for step in steps] == [[1], None, [3], None]
    assert steps[1].preview().getcolors() == [(32 * 32, (128, 128, 128))]
    assert steps[-1].result.flagged_seeds == [2, 4]


@pytest.mark.parametrize(("guidance", "batch"), [(0, 1), (1, 1), (1.01, 2)])
def test_guidance_is_one_batched_call_and_off_at_1(guidance, batch):
    with Pipeline("demo", provider="cpu") as pipe:
        runs = watch(pipe)
        pipe.generate("a cat", steps=3, guidance=guidance)
    assert rows_of(runs, "unet/stage.deep", "first.skip_1") == [batch] * 3


def test_an_unused_negative_prompt_warns(demo, caplog):
    demo.generate("a cat", negative="a dog", guidance=1, steps=1)
    assert "no effect" in caplog.text


def test_two_processes_give_identical_pixels_without_torch(demo):
    samplers = ["euler", "euler-a", "dpmpp-2m-sde", "lcm"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "diffusers", "onnx"]))
from ortdiffusion import Pipeline
with Pipeline("demo", provider="cpu") as pipe:
    for sampler in {samplers}:
        pipe.generate("a dog", seed=4, steps=4, sampler=sampler).save(sampler + ".png")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    for sampler in samplers:
        ours = demo.generate("a dog", seed=4, steps=4, sampler=sampler).image
        with Image.open(f"{sampler}.png") as theirs:
            assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "eular"}, "Did you mean 'euler'"),
        ({"schedule": "karas"}, "Did you mean 'karras'"),
        ({"stpes": 3}, "Did you mean 'steps'"),
        ({"width": 100}, "Use 96 or 104"),
        ({"height": 3}, "Use 8"),
        ({"width": 0}, "from 1 to"),
        ({"guidance": float("nan")}, "`guidance` must be a number"),
        ({"guidance": float("inf")}, "`guidance` must be a number"),
        ({"guidance": "7"}, "`guidance` must be a number"),
        ({"steps": 2.5}, "whole number"),
        ({"steps": True}, "whole number"),
        ({"seed": -2}, "whole number"),
        ({"count": None}, "whole number"),
        ({"negative": ["a"]}, "must be text"),
        ({"negative": "\udcff"}, "UTF-8"),
        ({"rng": "mps"}, "cpu"),
        ({"sampler": "lcm", "steps": 51}, "only 50"),
        ({"refiner_start": 0.5}, "needs a refiner"),
    ],
)
def test_bad_requests_are_refused_before_any_graph_loads(options, message):
    pipe = Pipeline("demo", provider="cpu")
    with pytest.raises(InputError, match=message):
        pipe.stream("a dog", **options)
    assert not pipe._pool.loaded


@pytest.mark.parametrize("part", ["text_encoder", "unet", "vae_decoder"])
def test_non_finite_values_name_their_stage(demo_copy, part):
    data = demo_copy / part / "model.onnx.data"
    data.write_bytes(b"\xff" * data.stat().st_size)
    with pytest.raises(GenerationError, match=f"The {part} produced NaN"):
        Pipeline(demo_copy, provider="cpu").generate("a dog", steps=1)


def test_an_export_works_after_a_move_and_without_its_encoder(demo, demo_copy):
    moved = demo_copy.rename(demo_copy.with_name("ein Modell é 模型"))
    shutil.rmtree(moved / "vae_encoder")
    options = {"seed": 1, "steps": 2}
    drawn = Pipeline(moved, provider="cpu").generate("a dog", **options).image
    assert drawn == demo.generate("a dog", **options).image


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=99), "Upgrade"),
        (lambda m: m.update(family="sd3"), "unknown family"),
        (lambda m: m.pop("parts"), "lacks"),
        (lambda m: m["recipe"]["defaults"].update(steps="many"), "steps has an unexpected"),
        (lambda m: m["files"].update({"../x": {"size": 0, "sha256": ""}}), "outside"),
        (lambda m: m["files"]["unet/model.onnx"].update(size=1), "instead of 1"),
    ],
)
def test_a_damaged_manifest_is_explained(demo_copy, edit, message):
    manifest = json.loads((demo_copy / "ortdiffusion.json").read_bytes())
    edit(manifest)
    (demo_copy / "ortdiffusion.json").write_text(json.dumps(manifest))
    with pytest.raises(ModelError, match=message):
        Pipeline(demo_copy, provider="cpu")


def test_low_memory_holds_one_graph_and_draws_the_same(demo):
    with Pipeline("demo", provider="cpu", low_memory=True) as pipe:
        runs = watch_loaded(pipe)
        result = pipe.generate("a dog", seed=1, steps=2, count=2)
    assert {loaded for _, loaded in runs} == {1}
    order = [part.name for part, _ in itertools.groupby(folder for folder, _ in runs)]
    assert order == ["text_encoder", "unet", "vae_decoder"]
    assert result.images == demo.generate(result.request).images


@pytest.mark.parametrize(("free", "expected"), [(5 * 10**7, True), (10**10, False), (None, False)])
def test_low_memory_turns_itself_on(monkeypatch, free, expected):
    monkeypatch.setattr(memory, "free_memory", lambda provider, **_: free)
    assert Pipeline("demo", provider="cpu").low_memory is expected


def test_a_graph_that_does_not_fit_is_retried_alone(demo, monkeypatch):
    pipe, open_session = Pipeline("demo", provider="cpu"), sessions.open_session

    def one_at_most(path, *arguments):
        if any(other.parent != Path(path).parent for other in pipe._pool.loaded):
            raise RuntimeError("CUDA failure 2: out of memory")
        return open_session(path, *arguments)

    monkeypatch.setattr(sessions, "open_session", one_at_most)
    result = pipe.generate("a dog", seed=1, steps=2)
    assert pipe.low_memory
    assert result.image == demo.generate(result.request).image


def test_mapped_weights_draw_the_same_and_the_encoder_makes_room(demo, monkeypatch):
    expected = demo.generate("a dog", seed=1, steps=2)
    monkeypatch.setattr(graph_files, "_LARGE_WEIGHTS", 0)
    with Pipeline("demo", provider="cpu") as pipe:
        assert psnr(pipe.generate(expected.request).image, expected.image) >= 70
        assert {path.parent.name for path in pipe._pool.loaded} == {"unet", "vae_decoder"}


def test_closing_unloads():
    with Pipeline("demo", provider="cpu") as pipe:
        pipe.generate("a dog", steps=1)
    assert not pipe._pool.loaded
    with pytest.raises(OrtDiffusionError, match="closed"):
        pipe.generate("a dog")
