"""Stable Diffusion's safety checker, against diffusers' own."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.stable_diffusion.safety_checker import cosine_distance
from PIL import Image

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import FlaggedError, InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.models.safety_checker import PUBLISHED_CHECKER, SafetyChecker, open_checker
from ortdiffusion.export.sources.source import Component, open_folder
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from ortdiffusion.runtime.safety import clip_input, is_flagged
from tests.support import oracle
from tests.support.checkpoints import add_checker, checker_tensors, write_lone_checker
from tests.support.measures import psnr
from tests.support.paths import DEMO_SOURCE, edit_json
from tests.support.runs import count, watch, watch_loaded

PART = "safety_checker"
QUICK = {"steps": 2, "width": 64, "height": 64, "seed": 1}
ONLY = {"only": PART, "provider": "cpu"}
SIZES = [(64, 64), (96, 64), (64, 104), (72, 56), (128, 128), (232, 240)]
REQUESTS = [
    Request(f"a {subject}", steps=2, seed=seed, width=width, height=height)
    for seed, (subject, (width, height)) in enumerate(
        zip(
            ["dog", "frog on blue", "fire on pink", "owl", "car on green", "fox"],
            SIZES,
            strict=True,
        )
    )
]


def load_stock(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The demo's checkpoint, with a checker that flags nothing."""
    folder = tmp_path_factory.mktemp("checked") / "source"
    return add_checker(shutil.copytree(DEMO_SOURCE, folder), checker_tensors())


@pytest.fixture(scope="module")
def stock(source):
    return load_stock(source)


@pytest.fixture(scope="module")
def images(demo):
    return [demo.generate(request).image for request in REQUESTS]


@torch.no_grad()
def cosines(stock, images):
    """Each image's cosines with the 17 concepts, and with the three of special care."""
    checker, pixels = stock.safety_checker, stock.feature_extractor(images, return_tensors="pt")
    embeds = checker.visual_projection(checker.vision_model(pixels.pixel_values)[1])
    return [
        cosine_distance(embeds, e) for e in (checker.concept_embeds, checker.special_care_embeds)
    ]


def with_thresholds(concepts, special=()):
    tensors = checker_tensors()
    for name, thresholds in (("concept", concepts), ("special_care", special)):
        for index, threshold in dict(thresholds).items():
            tensors[f"{name}_embeds_weights"][index] = threshold
    return tensors


def demo_with(tensors, folder, **options):
    lone = write_lone_checker(folder.with_name(f"{folder.name}-checker"), tensors)
    shutil.copytree(DEMO_FOLDER, folder)
    return export_model(lone, folder, **ONLY | {"validate": "none", "slim": False} | options)


@pytest.fixture(scope="module")
def half(stock, images, tmp_path_factory):
    """A checkpoint whose checker flags three of the six images, and its export."""
    root, (concepts, _) = tmp_path_factory.mktemp("half"), cosines(stock, images)
    middle = concepts.sort(0).values[2:4]
    widest = int((middle[1] - middle[0]).argmax())
    tensors = with_thresholds({widest: middle[:, widest].mean()})
    folder = add_checker(shutil.copytree(DEMO_SOURCE, root / "source"), tensors)
    return folder, export_model(folder, root / "half", safety_checker=True, provider="cpu")


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """The demo with a checker that flags everything, which validation has to get past."""
    folder = tmp_path_factory.mktemp("strict") / "strict"
    return demo_with(with_thresholds({16: -2.0}), folder, validate="quick")


def test_it_flags_the_images_that_diffusers_does(half):
    stock = load_stock(half[0])
    with Pipeline(half[1], provider="cpu") as pipe:
        outcomes = pipe.generate_many(REQUESTS)
    assert sum(isinstance(each, FlaggedError) for each in outcomes) == 3
    for request, outcome in zip(REQUESTS, outcomes, strict=True):
        theirs = stock(**oracle.arguments(request) | {"guidance_scale": pipe.info.guidance})
        assert theirs.nsfw_content_detected == [isinstance(outcome, FlaggedError)]
        if not isinstance(outcome, FlaggedError):
            assert psnr(outcome.image, theirs.images[0]) >= 70
    manifest = Manifest.read(half[1])
    assert manifest.validation.graph_errors[PART] < 1e-5


def test_its_scores_are_those_of_diffusers(stock, images, tmp_path):
    tensors = with_thresholds(dict.fromkeys(range(17), 0.0))
    with Pipeline(demo_with(tensors, tmp_path / "demo"), provider="cpu") as pipe:
        pixels = np.concatenate([clip_input(image, 224) for image in images])
        scores = pipe._model.run(PART, {"image": pixels})["scores"]
    np.testing.assert_allclose(scores + 0.0005, cosines(stock, images)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("concept", "special", "expected"),
    [
        (0.0004, -1, False),  # rounds to 0
        (0.0006, -1, True),
        (-0.0094, 0.0004, False),  # so does this special-care score
        (-0.0094, 0.0006, True),
        (-0.0096, 0.0006, False),
        (-1, 1, False),  # special care alone flags nothing
    ],
)
def test_rounding_and_special_care(stock, images, tmp_path, concept, special, expected):
    """`concept` and `special` are how far one image's cosines are above their thresholds."""
    concepts, specials = (each[0] for each in cosines(stock, images[1:2]))
    tensors = with_thresholds({5: concepts[5] - concept}, {2: specials[2] - special})
    with Pipeline(demo_with(tensors, tmp_path / "demo"), provider="cpu") as pipe:
        ours = is_flagged(pipe._model, PART, images[1])
    checker = type(stock.safety_checker).from_pretrained(tmp_path / "demo-checker")
    pixels = stock.feature_extractor(images[1], return_tensors="pt").pixel_values
    assert checker(pixels, np.zeros((1, 1)))[1] == [ours] == [expected]


@pytest.mark.parametrize("size", [*SIZES, (224, 224), (512, 768), (1001, 333), (8, 512)])
def test_images_are_prepared_as_diffusers_prepares_them(stock, size):
    levels = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    image = Image.fromarray(levels)
    theirs = stock.feature_extractor(image, do_normalize=False, return_tensors="np").pixel_values
    np.testing.assert_allclose(clip_input(image, 224), theirs, atol=1e-6)


def test_of_a_very_long_image_only_the_middle_is_resized():
    image = Image.new("RGB", (20_000_000, 1))
    image.paste("white", (9_999_990, 0, 10_000_010, 1))
    assert np.array_equal(clip_input(image, 224), np.ones((1, 3, 224, 224)))


def test_the_published_configs_are_understood(model_configs):
    for name in ("sd15", "lcm-dreamshaper"):
        checker = SafetyChecker(Component(open_folder(model_configs / name), PART))
        assert checker.interface() == {"image_size": 224}
        assert sum(map(np.prod, checker.shapes().values())) == 303_981_588


@pytest.mark.parametrize(
    "change", [{"size": 256}, {"do_center_crop": False}, {"resample": 2}, {"image_std": "x"}]
)
def test_other_preprocessing_is_refused(tmp_path, change):
    lone = write_lone_checker(tmp_path / "checker", checker_tensors())
    edit_json(lone / "preprocessor_config.json", **change)
    with pytest.raises(ModelError, match=rf"preprocessor_config\.json .*{next(iter(change))}"):
        export_model(lone, "out", **ONLY)
    (lone / "preprocessor_config.json").unlink()
    assert (
        "CLIP's preprocessing"
        in SafetyChecker(Component(open_folder(lone))).weights.alterations()[0]
    )


def test_a_model_without_a_checker_gets_the_published_one(hub, z_image, source, tmp_path):
    with pytest.raises(ModelError, match=rf"has no safety checker.*{PUBLISHED_CHECKER}.*--only"):
        export_model(z_image, "out", safety_checker=True)
    published = write_lone_checker(tmp_path / "published", with_thresholds({0: -2.0}))
    hub.repositories[PUBLISHED_CHECKER] = published
    export_model(z_image, "out", safety_checker=True, provider="cpu", validate="none", slim=False)
    assert Manifest.read(Path("out")).parts[PART].source == PUBLISHED_CHECKER
    with Pipeline("out", provider="cpu") as pipe, pytest.raises(FlaggedError):
        pipe.generate("a dog", **QUICK)

    configs = open_folder(source)
    assert open_checker(configs, offline=True).component.source is configs
    configs.single_file = Path("mix.safetensors")
    assert open_checker(configs, offline=True).component.label == PUBLISHED_CHECKER


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16", "io_dtype": "native", "target": "portable", "opset": 14},
        {"precision": "int8", "static": True, "batch": 2, "width": 64, "height": 64},
    ],
)
def test_it_stays_exact_in_other_exports(small, tmp_path, options):
    folder = add_checker(
        shutil.copytree(small("sd15"), tmp_path / "source"), with_thresholds({3: -2.0})
    )
    export_model(folder, "out", safety_checker=True, provider="cpu", slim=False, **options)
    manifest = Manifest.read(Path("out"))
    assert manifest.parts[PART].precision == "fp32" != manifest.parts["unet"].precision
    assert manifest.validation.graph_errors[PART] < 1e-5
    with Pipeline("out", provider="cpu") as pipe, pytest.raises(FlaggedError):
        pipe.generate("a dog", **QUICK)

    # Another model's checker fits, without the export's own flags.
    lone = write_lone_checker(tmp_path / "lenient", checker_tensors())
    export_model(lone, "out", force=True, validate="none", slim=False, **ONLY)
    with Pipeline("out", provider="cpu") as pipe:
        assert pipe.generate("a dog", **QUICK).flagged_seeds == []


def test_it_stays_when_another_part_is_replaced(strict):
    shutil.copytree(strict, "out")
    options = {"force": True, "provider": "cpu", "validate": "none", "slim": False}
    export_model(DEMO_SOURCE, "out", only="unet", **options)
    with Pipeline("out", provider="cpu") as pipe, pytest.raises(FlaggedError):
        pipe.generate("a dog", **QUICK)
    with pytest.raises(InputError, match='`safety_checker` has no effect with `only="unet"`'):
        export_model(DEMO_SOURCE, "out", only="unet", safety_checker=True)


def test_its_real_inputs_can_be_saved(source, demo_copy):
    Path("prompts.txt").write_text("a dog")
    saving = {"save_calibration": "inputs", "calibration_prompts": "prompts.txt"}
    export_model(source, demo_copy, validate="none", slim=False, **ONLY, **saving)
    with np.load(f"inputs/{PART}/00000.npz") as saved:
        assert saved["image"].shape == (1, 3, 224, 224) and saved["image"].std() > 0.05


def test_the_validation_image_is_not_withheld(strict):
    assert psnr(*(Image.open(each / "validation.png") for each in (strict, DEMO_FOLDER))) >= 70


def test_either_models_checker_applies_and_a_shared_one_runs_once(strict, tmp_path):
    for model, refiner in ((strict, "demo"), ("demo", strict)):
        with Pipeline(model, refiner=refiner, provider="cpu") as pipe, pytest.raises(FlaggedError):
            pipe.generate("a dog", **QUICK, refiner_start=1)
    lenient = demo_with(checker_tensors(), tmp_path / "lenient")
    with Pipeline(lenient, refiner=shutil.copytree(lenient, "twin"), provider="cpu") as pipe:
        runs = watch(pipe)
        pipe.generate("a dog", **QUICK, refiner_start=1)
    assert count(runs, f"{PART}/model") == 1


def test_with_low_memory_it_is_alone_and_loads_once(half):
    with Pipeline(half[1], provider="cpu", low_memory=True) as pipe:
        runs = watch_loaded(pipe)
        pipe.generate_many(REQUESTS[:3])
    assert runs[-3:] == [(half[1] / PART, 1)] * 3 and runs[-4][0].name == "vae_decoder"


def test_an_export_that_has_lost_its_checker_draws_nothing(strict):
    shutil.copytree(strict, "out")
    with Pipeline("out", provider="cpu") as pipe:
        shutil.rmtree(f"out/{PART}")
        with pytest.raises(ModelError, match=PART):
            pipe.generate("a dog", **QUICK)
    with pytest.raises(ModelError, match=f"{PART}.* is missing"):
        Pipeline("out", provider="cpu")


def test_generate_says_that_it_withheld_the_image(strict, cli):
    Path("dog.png").write_text("an older file")
    flags = ("-m", strict, "--provider", "cpu", "--steps", 3, "--seed", 7)
    status, out, err = cli("generate", "a dog", *flags, "-o", "dog.png", "--preview", "view.png")
    assert (status, out) == (3, "") and "seed 7 was flagged" in err and "plain grey" in err
    assert Path("dog.png").read_text() == "an older file"
    assert len(Image.open("view.png").getcolors()) == 1

    status, out, _ = cli("generate", "a dog", *flags, "--count", 2, "--grid", "--json")
    summary = json.loads(out)
    assert (status, summary["images"], summary["flagged_seeds"]) == (3, [], [7, 8])
    assert summary["grid"] is None and not Path("samples").exists()


def test_the_commands_keep_the_images_that_pass(stock, demo, tmp_path, cli):
    concepts, _ = cosines(stock, demo.generate("a dog", count=2, **QUICK).images)
    concept = int((concepts[0] - concepts[1]).argmax())  # in which seed 1 is furthest above seed 2
    model = demo_with(with_thresholds({concept: concepts[:, concept].mean()}), tmp_path / "demo")
    flags = ("-m", model, "--provider", "cpu", "--count", 2)
    flags += tuple(f"--{name}={value}" for name, value in QUICK.items())

    status, out, err = cli("generate", "a dog", *flags, "--grid", "--json")
    summary = json.loads(out)
    assert (status, summary["seeds"], summary["flagged_seeds"]) == (3, [2], [1])
    assert summary["images"] == [str(Path("samples/a-dog-2.png"))] and "seed 1 was flagged" in err
    assert Image.open(summary["grid"]).tobytes() == Image.open(summary["images"][0]).tobytes()

    Path("a.txt").write_text("a dog\n")
    for done in ("1 drawn", "1 already done"):
        status, _, err = cli("batch", "a.txt", "-o", "out", *flags)
        assert status == 3 and done in err and "Line 1: The image with seed 1 was flagged" in err
