"""Same seed, same picture: the trained demo against stock diffusers."""

import shutil

import pytest

pytest.importorskip("diffusers")

import diffusers
import torch

from ortdiffusion import Pipeline
from tests.support import oracle
from tests.support.measures import relative_error
from tests.support.paths import DEMO_SOURCE, read_json, write_json


@pytest.mark.parametrize(
    "name",
    ["sd15", "sd15-inpaint", "sd21", "lcm-dreamshaper", "sdxl", "sdxl-refiner", "sdxl-turbo"],
)
def test_published_scheduler_configs(name, model_configs, exported, tmp_path):
    source = shutil.copytree(DEMO_SOURCE, tmp_path / name)
    config = read_json(model_configs / name / "scheduler" / "scheduler_config.json")
    config["prediction_type"] = "v_prediction"  # what the demo learnt
    write_json(source / "scheduler" / "scheduler_config.json", config)
    scheduler = getattr(diffusers, config["_class_name"]).from_pretrained(source / "scheduler")
    with Pipeline(exported(source, validate="none", slim=False), provider="cpu") as pipeline:
        result = pipeline.generate("Draw a dog", seed=1, steps=12)
        stock = oracle.load(source, scheduler=scheduler)
        oracle.assert_matches(result, stock)
        # Another sampler inherits from the model's config what it would in diffusers.
        stock.scheduler = diffusers.HeunDiscreteScheduler.from_config(stock.scheduler.config)
        oracle.assert_matches(pipeline.generate("a cat", seed=2, steps=4, sampler="heun"), stock)


@pytest.mark.parametrize(
    ("sampler", "schedule", "stock", "changes"),
    [
        ("euler", None, "EulerDiscreteScheduler", {}),
        ("euler-a", None, "EulerAncestralDiscreteScheduler", {}),
        ("deis", None, "DEISMultistepScheduler", {}),
        ("dpm2-a", "karras", "KDPM2AncestralDiscreteScheduler", {"use_karras_sigmas": True}),
        ("euler", "beta", "EulerDiscreteScheduler", {"use_beta_sigmas": True}),
        ("ddim", None, "DDIMScheduler", {"clip_sample": False}),
        ("dpmpp-2m", "karras", "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:__array_wrap__")  # diffusers' own
def test_chosen_samplers(demo, sampler, schedule, stock, changes):
    scheduler = getattr(diffusers, stock).from_pretrained(DEMO_SOURCE / "scheduler", **changes)
    result = demo.generate("Draw a dog", seed=5, steps=20, sampler=sampler, schedule=schedule)
    oracle.assert_matches(result, oracle.load(DEMO_SOURCE, scheduler=scheduler))


@pytest.mark.parametrize(("width", "height"), [(8, 8), (8, 24), (72, 136), (200, 104)])
def test_any_side_that_is_a_multiple_of_8(demo, width, height):
    result = demo.generate("a fox", seed=2, steps=5, width=width, height=height)
    assert result.image.size == (width, height)
    oracle.assert_matches(result, oracle.cached(DEMO_SOURCE))


@pytest.mark.parametrize(
    "options", [{"guidance": 0}, {"guidance": 1}, {"guidance": 7.5, "negative": "a cat on blue"}]
)
def test_guidance(demo, options):
    result = demo.generate("Draw a dog", seed=3, steps=8, **options)
    oracle.assert_matches(result, oracle.cached(DEMO_SOURCE))


@pytest.mark.parametrize(
    "fault", [{"num_inference_steps": 21}, {"guidance_scale": 2.1}, {"prompt": "Draw a dog."}]
)
def test_the_bar_notices_small_faults(demo, fault):
    result = demo.generate("Draw a dog", seed=1, steps=20, guidance=2)
    with pytest.raises(AssertionError):
        oracle.assert_matches(
            result, oracle.cached(DEMO_SOURCE), oracle.arguments(result.request) | fault
        )


def test_guidance_rescale(demo, caplog):
    options = {"seed": 3, "steps": 8, "guidance": 7.5}
    result = demo.generate("Draw a dog", guidance_rescale=0.7, **options)
    call = oracle.arguments(result.request) | {"guidance_rescale": 0.7}
    oracle.assert_matches(result, oracle.cached(DEMO_SOURCE), call)
    with pytest.raises(AssertionError):
        oracle.assert_matches(result, oracle.cached(DEMO_SOURCE))
    demo.generate("Draw a dog", steps=1, guidance=1, guidance_rescale=0.7)
    assert "`guidance_rescale` has no effect" in caplog.text


@pytest.mark.parametrize("cfg", ["split", "if"])
def test_guidance_rescale_where_the_graph_does_the_guidance(exported, cfg):
    with Pipeline(exported(DEMO_SOURCE, cfg=cfg, validate="none"), provider="cpu") as pipeline:
        result = pipeline.generate("a dog", seed=3, steps=4, guidance=7.5, guidance_rescale=1)
    call = oracle.arguments(result.request) | {"guidance_rescale": 1}
    oracle.assert_matches(result, oracle.cached(DEMO_SOURCE), call)


def test_scheduled_prompts_equal_diffusers_with_embeddings_swapped_between_steps(demo):
    prompts = ["a dog on blue"] * 2 + ["a cat on blue"] * 4
    negatives = ["a fox", "a rocket"] * 3
    options = {"negative": "a [fox|rocket]", "seed": 3, "steps": 6, "count": 2, "sampler": "euler"}
    result = demo.generate("a [dog:cat:0.4] on blue", **options)
    scheduler = diffusers.EulerDiscreteScheduler.from_pretrained(DEMO_SOURCE / "scheduler")
    stock = oracle.load(DEMO_SOURCE, scheduler=scheduler)

    def swap(pipeline, index, timestep, tensors):
        following = min(index + 1, 5)
        pair = stock.encode_prompt(prompts[following], "cpu", 1, True, negatives[following])
        return {"prompt_embeds": torch.cat(pair[::-1])}

    for index, seed in enumerate(result.seeds):
        call = oracle.arguments(result.request) | {"generator": torch.manual_seed(seed)}
        call |= {"prompt": prompts[0], "negative_prompt": negatives[0], "output_type": "latent"}
        latents = stock(**call, callback_on_step_end=swap).images.numpy()
        assert relative_error(result.latents[index : index + 1], latents) <= 1e-4
