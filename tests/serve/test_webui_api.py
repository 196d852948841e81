"""The web UI's API: the real webuiapi client, and the calls of Open WebUI and SillyTavern."""

import base64
import json
import random
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image, ImageOps

from ortdiffusion import Pipeline, upscale
from tests.support.clients import (
    KEY,
    QUICK,
    SAME,
    ask,
    client_of,
    data_url,
    from_data_url,
    image_of,
    run_job,
    send,
)
from tests.support.paths import SUNSET
from tests.support.processes import serving, serving_app

webuiapi = pytest.importorskip("webuiapi")

from ortdiffusion.serve import create_app  # noqa: E402
from ortdiffusion.serve.webui_api import payloads  # noqa: E402

TXT2IMG, IMG2IMG = "/sdapi/v1/txt2img", "/sdapi/v1/img2img"
DOG = {"prompt": "a dog", **SAME}
DEFAULTS = {"sampler": "euler-a", "guidance": 7}  # webuiapi's
EDGES = Image.open(SUNSET.with_name("butterfly-edges.png")).convert("RGB")
UNIT = {"model": "demo-canny", "image": data_url(EDGES)}
MASK = Image.new("L", (64, 64))
MASK.paste(255, (16, 16, 48, 48))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    from ortdiffusion.runtime.library import DEMO_FOLDER

    models = tmp_path_factory.mktemp("server") / "models"
    shutil.copytree(SUNSET.parent, models / "loras")
    shutil.copytree(DEMO_FOLDER, models / "second")
    (models / "embeddings").mkdir()
    (models / "embeddings" / "word.pt").touch()
    flags = ("-m", "demo", "-m", "second", "--provider", "cpu", "--api-key", KEY, "--queue", 1)
    with serving(*flags, folder=models.parent) as address:
        yield address


def api_of(url, user="anna"):
    return webuiapi.WebUIApi(port=urlsplit(url).port, username=user, password=KEY)


@pytest.fixture
def api(url, request):
    return api_of(url, request.node.originalname)


@pytest.fixture(scope="module")
def dog(demo):
    return demo.generate("a dog", **SAME).image


def basic(text):
    return {"Authorization": f"Basic {base64.b64encode(text.encode()).decode()}"}


def control(**fields):
    return {"alwayson_scripts": {"controlnet": {"args": [UNIT | fields]}}}


def test_all_three_apis_and_the_command_give_the_same_pixels(url, api, cli):
    own = {"negative": "a cat", "guidance": 3, "sampler": "DPM++ 2M Karras", "steps": 3, "seed": 5}
    flags = [each for name, value in own.items() for each in (f"--{name}", value)]
    command = ("generate", "a dog", "-m", "demo", "--size", "64x72", "--provider", "cpu")
    assert cli(*command, *flags, "-o", "a.png")[0] == 0
    theirs = {"negative_prompt": "a cat", "cfg_scale": 3, "sampler_name": "DPM++ 2M Karras"}
    images = [
        api.txt2img(prompt="a dog", width=64, height=72, steps=3, seed=5, **theirs).image,
        image_of(
            client_of(url).images.generate(prompt="a dog", size="64x72", extra_body=own).data[0]
        ),
        from_data_url(run_job(url, {"prompt": "a dog", "size": "64x72", **own})[0][0]["image"]),
    ]
    assert [each.tobytes() for each in images] == [Image.open("a.png").tobytes()] * 3


def test_txt2img_with_batches_and_its_info_and_png_info(api, demo):
    result = api.txt2img(**DOG | {"prompt": "a dog <lora:sunset:0.5>"}, batch_size=2, n_iter=2)
    expected = demo.generate("a dog", count=4, lora=(SUNSET, 0.5), **SAME, **DEFAULTS)
    assert [each.tobytes() for each in result.images] == [e.tobytes() for e in expected.images]
    assert (result.info["all_seeds"], result.info["warnings"]) == ([1, 2, 3, 4], [])
    read = api.png_info(result.images[2])
    assert read.info == result.info["infotexts"][2] and read.parameters["Seed"] == "3"
    assert api.png_info(MASK).info == ""


def test_our_options_that_the_web_ui_lacks_go_by_our_names(url, demo):
    ours = {"guidance_end": 0.5, "weighting": False}
    answer = ask(url, TXT2IMG, DOG | {"prompt": "a (dog)"} | ours)[1]
    expected = demo.generate("a (dog)", **SAME, **ours).image
    assert from_data_url(answer["images"][0]).tobytes() == expected.tobytes()
    assert json.loads(answer["info"])["warnings"] == []


def test_hires_counts_the_steps_that_run(api, demo):
    hires = {"enable_hr": True, "denoising_strength": 0.5, "hr_upscaler": "Lanczos"}
    expected = demo.generate("a dog", hires=1.5, hires_steps=6, **SAME, **DEFAULTS).image
    for size in ({"hr_scale": 1.5}, {"hr_resize_x": 96}):
        result = api.txt2img(**DOG, **hires, **size, hr_second_pass_steps=3, hr_prompt="a dog")
        assert result.image.tobytes() == expected.tobytes()


def test_img2img_and_inpainting(api, demo, dog):
    def same(theirs, **ours):
        drawn = api.img2img(**{"images": [dog], "prompt": "a cat", **SAME, **theirs}).image
        ours = {"image": dog, "strength": 0.75, **SAME, **DEFAULTS, **ours}
        return drawn.tobytes() == demo.generate("a cat", **ours).image.tobytes()

    whole = {"mask_image": MASK, "inpainting_fill": 1, "inpaint_full_res": False}
    strokes = Image.merge("LA", (Image.new("L", MASK.size), MASK))
    inverted = {"mask_image": ImageOps.invert(MASK), "inpainting_mask_invert": 1}
    assert same({})
    assert same({"images": [ImageOps.expand(dog, (16, 0))], "resize_mode": 1})
    for variant in ({}, {"mask_image": strokes}, inverted):
        assert same(whole | variant, mask=MASK, mask_blur=4)
    only_masked = {"inpaint_full_res": True, "inpaint_full_res_padding": 8, "mask_blur": 0}
    assert same(whole | only_masked, mask=MASK, mask_padding=8)
    assert not same(whole | {"inpainting_fill": 0}, mask=MASK, mask_blur=4)
    assert api.img2img(images=[dog], **DOG | {"width": 96}, **whole).image.size == (96, 64)


def test_fill_takes_the_colours_around_the_mask_and_padding_repeats_the_edges():
    from ortdiffusion.serve.webui_api import translation

    picture = Image.new("RGB", (64, 64), (10, 200, 90))
    picture.paste("red", mask=MASK)
    assert np.abs(np.asarray(translation.filled(picture, MASK), int) - (10, 200, 90)).max() <= 1
    assert translation.filled(picture, Image.new("L", (64, 64), 255)).getcolors() == [
        (4096, (128,) * 3)
    ]
    padded = translation.shaped_like(picture, (128, 64), translation.PAD)
    assert padded.crop((32, 0, 96, 64)).tobytes() == picture.tobytes()
    assert padded.getpixel((0, 32)) == (10, 200, 90)


def test_controlnet_units(api, demo, dog):
    def drawn(**unit):
        unit = webuiapi.ControlNetUnit(model="demo-canny [0a1b2c3d]", weight=0.8, **unit)
        return api.txt2img(**DOG, controlnet_units=[unit]).image.tobytes()

    def ours(picture, **options):
        steered = {"controlnet": "demo-canny:0.8", "control_image": picture, **options}
        return demo.generate("a dog", **SAME, **DEFAULTS, **steered).image.tobytes()

    assert api.controlnet_model_list() == ["demo-canny"]
    assert drawn(image=EDGES, guidance_end=0.5) == ours(EDGES, control_end=0.5)
    assert drawn(image=ImageOps.invert(EDGES), module="invert") == ours(EDGES)
    assert drawn(image=dog, module="canny") == ours(dog, control_prep="canny:64:64")
    assert drawn(image=dog, module="canny") != ours(dog, control_prep="canny")
    plain = demo.generate("a dog", **SAME, **DEFAULTS).image.tobytes()
    assert drawn(image=EDGES, enabled=False) == plain
    drawn(image=EDGES)
    assert api.txt2img(**DOG).image.tobytes() == plain  # the client forgets its units


def test_ip_adapter_units_and_upscalers(add_ons):
    shutil.copytree(add_ons / "sharp", add_ons / "RealESRGAN_x4plus")
    picture, size = Image.open("c.png"), {"width": 32, "height": 32, "steps": 2, "seed": 1}
    with Pipeline("base", provider="cpu") as pipe, serving_app(create_app(pipe)) as url:
        api = api_of(url)
        unit = webuiapi.ControlNetUnit(picture, model="style", module="ip-adapter_clip_sd15")
        drawn = api.txt2img(prompt="a", controlnet_units=[unit], **size).image
        expected = pipe.generate("a", ip_adapter="style:1", ip_image=picture, **size, **DEFAULTS)
        assert drawn.tobytes() == expected.image.tobytes()
        assert "sharp" in [each["name"] for each in api.get_upscalers()]
        large = upscale(picture, "sharp", provider="cpu")
        enlarge = api.extra_single_image
        named = {"upscaler_1": webuiapi.Upscaler.ESRGAN_4x, "upscaling_resize": large.scale}
        assert enlarge(picture, **named).image.tobytes() == large.image.tobytes()
        assert enlarge(picture, upscaler_1="Lanczos", upscaling_resize=1.5).image.size == (48, 48)
        to_size = {"resize_mode": 1, "upscaling_resize_w": 70, "upscaling_resize_h": 40}
        assert enlarge(picture, upscaler_1="sharp", **to_size).image.size == (70, 40)
        assert enlarge(picture).image.tobytes() == picture.tobytes()
        with pytest.raises(RuntimeError, match="gfpgan_visibility"):
            enlarge(picture, gfpgan_visibility=1)


def test_the_lists_name_only_what_is_accepted(url, api):
    assert api.util_get_model_names() == ["demo", "second"]
    assert [each["name"] for each in api.get_loras()] == ["sunset"]
    assert list(api.get_embeddings()["loaded"]) == ["word"]
    choices = [{"sampler_name": name} for name in api.util_get_sampler_names()]
    choices += [
        {"scheduler": each[key]} for each in api.get_schedulers() for key in ("name", "label")
    ]
    hires = {"enable_hr": True, "hr_scale": 1}
    upscalers = api.get_upscalers() + api.get_latent_upscale_modes()
    choices += [hires | {"hr_upscaler": each["name"]} for each in upscalers]
    for fields in choices:
        assert ask(url, TXT2IMG, DOG | {"width": 16, "height": 16} | fields)[0] == 200, fields


def test_open_webuis_calls_and_that_each_client_has_its_own_options(url, api, demo):
    login = basic(f"open-webui:{KEY}")
    options = ask(url, "/sdapi/v1/options", **login)[1]  # it sends all of them back
    changed = options | {"sd_model_checkpoint": "second"}
    assert ask(url, "/sdapi/v1/options", changed, **login)[0] == 200
    assert ask(url, "/sdapi/v1/options", **login)[1] == changed
    status, answer = ask(url, TXT2IMG, DOG | {"batch_size": 1}, **login)
    assert (status, json.loads(answer["info"])["sd_model_name"]) == (200, "second")
    assert api.util_get_current_model() == "demo"
    api.set_options({"randn_source": "GPU", "samples_format": "jpg", "CLIP_stop_at_last_layers": 2})
    expected = demo.generate("a dog", rng="cuda", clip_skip=2, **SAME, **DEFAULTS)
    assert base64.b64decode(api.txt2img(**DOG).json["images"][0]) == expected.to_bytes("jpeg")
    overridden = {"override_settings": {"sd_model_checkpoint": "second.safetensors [abc123]"}}
    assert api.txt2img(**DOG, **overridden).info["sd_model_name"] == "second"
    assert api.util_get_current_model() == "demo"


def test_sillytaverns_calls(url, demo):
    login = basic(KEY)
    for name in ("options", "upscalers", "latent-upscale-modes", "sd-vae", "samplers"):
        assert ask(url, f"/sdapi/v1/{name}", **login)[0] == 200
    progress = ask(url, "/sdapi/v1/progress", **login)[1]
    assert (progress["progress"], progress["state"]["job_count"]) == (0, 0)
    payload = DOG | {
        **{"url": url, "auth": KEY, "negative_prompt": "", "cfg_scale": 7, "clip_skip": 1},
        **{"sampler_name": "DDIM", "scheduler": "normal", "restore_faces": False},
        **{"enable_hr": False, "hr_upscaler": "Latent", "hr_scale": 1, "hr_additional_modules": []},
        **{"denoising_strength": 0.7, "hr_second_pass_steps": 0, "save_images": True},
        **{"override_settings": {"CLIP_stop_at_last_layers": 1}, "do_not_save_grid": False},
    }
    answer = ask(url, TXT2IMG, payload, **login)[1]
    expected = demo.generate("a dog", guidance=7, sampler="ddim", schedule="linspace", **SAME)
    assert from_data_url(answer["images"][0]).tobytes() == expected.image.tobytes()
    assert json.loads(answer["info"])["warnings"] == [] and KEY not in str(answer["parameters"])


@pytest.mark.parametrize("login", ["", "anna:", f"{KEY}:wrong", f"anna:{KEY}x"])
def test_a_wrong_password_is_refused(url, login):
    assert ask(url, "/sdapi/v1/options", **basic(login))[0] == 401
    assert ask(url, "/sdapi/v1/options", Authorization="Basic \xe9=")[0] == 401


def test_progress_and_interrupt_answer_in_a_full_queue_and_only_for_ones_own_jobs(url):
    anna, ben, carl = (api_of(url, name) for name in ("anna", "ben", "carl"))
    endless = DOG | {"steps": 500, "batch_size": 10, "width": 128, "height": 128}
    agent = {"User-Agent": "Python/3.12 aiohttp/3.11.2"}  # as with use_async
    running = send(url, endless, TXT2IMG, basic(f"anna:{KEY}") | agent)
    while not ((progress := anna.get_progress())["current_image"] and progress["eta_relative"]):
        pass
    assert from_data_url(progress["current_image"]).size == (128, 128)
    assert 0 < progress["progress"] < 1 and progress["state"]["sampling_steps"] == 5000
    waiting = send(url, endless, TXT2IMG, basic(f"ben:{KEY}") | agent)
    while (progress := ben.get_progress())["state"]["job"] != "queued":
        pass
    assert progress["current_image"] is None and ask(url, TXT2IMG, DOG)[0] == 429
    assert carl.get_progress()["progress"] == 0
    carl.interrupt()
    for client, connection in ((ben, waiting), (anna, running)):
        assert anna.get_progress()["state"]["job"] == "running"
        client.interrupt()
        answer = json.load(connection.getresponse())
        assert answer["images"] == [] and json.loads(answer["info"])["interrupted"]
    assert client_of(url).images.generate(prompt="a dog", **QUICK).data


def test_flagged_images_are_left_out_and_listed(demo):
    verdicts = iter([True, False, True])
    with serving_app(create_app(demo, safety_filter=lambda image: next(verdicts))) as url:
        answer = ask(url, TXT2IMG, DOG | {"batch_size": 2})[1]
        assert ask(url, TXT2IMG, DOG)[1]["error"]["code"] == "moderation_blocked"
    info = json.loads(answer["info"])
    assert (len(answer["images"]), info["all_seeds"], info["flagged_seeds"]) == (1, [2], [1])


START = {"init_images": [data_url(MASK)]}
HIRES = {"enable_hr": True}
REFUSED = [
    *(
        ({name: value}, name)
        for name, value in {
            "restore_faces": True,
            "tiling": True,
            "subseed_strength": 0.2,
            "styles": ["noir"],
            "s_churn": 1,
            "seed_resize_from_w": 512,
            "script_name": "x/y/z plot",
            "refiner_checkpoint": "second",
            "steps": "many",
            "batch_size": 11,
        }.items()
    ),
    ({"sampler_name": "Restart"}, "Unknown sampler"),
    ({"scheduler": "Polyexponential"}, "Unknown schedule"),
    ({"sampler_name": "DDIM", "eta": 1}, "eta of 0"),
    ({"sampler_name": "Euler a", "eta": 0}, "eta of 1"),
    ({"sampler_name": "Euler a", "s_noise": 1.1}, "s_noise"),
    ({"width": 60}, "multiple of 8"),
    ({"override_settings": {"sd_vae": "kl-f8.pt"}}, "sd_vae"),
    ({"override_settings": {"eta_noise_seed_delta": 31337}}, "eta_noise_seed_delta"),
    ({"override_settings": {"eta_ancestral": 0}}, "eta_ancestral"),
    ({"override_settings": {"token_merging_ratio": 0.5}}, "token_merging_ratio"),
    ({"override_settings": {"sd_model_checkpoint": "../absent"}}, "only 'demo', 'second'"),
    ({"alwayson_scripts": {"ADetailer": {"args": [True, {}]}}}, "ADetailer"),
    (HIRES | {"hr_prompt": "a cat"}, "hr_prompt"),
    (HIRES | {"hr_upscaler": "Latent (bicubic)"}, "no upscaler named"),
    (HIRES | {"hr_upscaler": str(SUNSET.parent)}, "no upscaler named"),
    (HIRES | {"hr_resize_x": 128, "hr_resize_y": 96}, "hr_resize_x"),
    (HIRES | {"hr_scale": 0.5}, "hr_scale"),
    (control(module="openpose"), "openpose"),
    (control(control_mode="ControlNet is more important"), "control_mode"),
    (control(model="me/edges"), "no ControlNet or IP-Adapter named"),
    (control(image=""), "no image"),
    (control(image=str(SUNSET.with_name("top-half.png"))), "`image`"),
    (control(module="canny", processor_res=256), "processor_res"),
    (control(mask=UNIT["image"]), "mask"),
    ({"init_images": []}, "init_images has 0"),
    ({"init_images": ["http://localhost/a.png"]}, "fetches nothing"),
    (START | {"resize_mode": 3}, "resize_mode"),
    (START | {"mask": data_url(MASK), "inpainting_fill": 2}, "inpainting_fill"),
    (START | {"initial_noise_multiplier": 1.1}, "initial_noise_multiplier"),
]


@pytest.mark.parametrize(("fields", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_would_change_the_picture_and_cant_be_honoured_is_an_error(url, fields, cause):
    status, answer = ask(url, IMG2IMG if "init_images" in fields else TXT2IMG, DOG | fields)
    assert status in (400, 404) and cause in answer["detail"] == answer["error"]["message"]


def test_what_changes_nothing_is_accepted(url, dog):
    idle = {"subseed": 5, "hr_prompt": "a cat", "hr_upscaler": "LDSR", "eta": 0.5, "mood": "calm"}
    scripts = {"ADetailer": {"args": [False]}, "ControlNet": {"args": [{}, {"module": "none"}]}}
    options = {"sd_vae": "Automatic", "show_progress_every_n_steps": 5}
    fields = DOG | idle | {"alwayson_scripts": scripts, "override_settings": options}
    answer = ask(url, TXT2IMG, fields)[1]
    assert from_data_url(answer["images"][0]).tobytes() == dog.tobytes()
    assert [each[:15] for each in json.loads(answer["info"])["warnings"]] == ["mood is ignored"]


def test_guidance_is_off_at_1_for_every_model_as_in_the_web_ui(klein, z_image, exported):
    turbo = exported(z_image, precision="fp32", slim=False, validate="none")
    small = {"prompt": "a dog", "width": 32, "height": 32, "steps": 2, "seed": 1}
    with (
        Pipeline(klein, provider="cpu") as first,
        Pipeline(turbo, provider="cpu") as second,
        serving_app(create_app([first, second])) as url,
    ):
        assert "set that to 1" in ask(url, TXT2IMG, small | {"cfg_scale": 7})[1]["detail"]
        forge = {"cfg_scale": 1, "distilled_cfg_scale": 3.5, "clip_skip": 2}
        assert ask(url, TXT2IMG, small | forge)[0] == 200
        chosen = {"override_settings": {"sd_model_checkpoint": turbo.name}}
        answer = ask(url, TXT2IMG, small | forge | chosen)[1]
        assert json.loads(answer["info"])["cfg_scale"] == 0


def test_no_value_of_any_field_is_a_fault_of_the_servers(url):
    rng, picture = random.Random(0), data_url(MASK.resize((16, 16)))
    values = [None, True, -1, 0, 0.5, 3, 1e300, float("nan"), 2**70, "", "x", "\ud800", picture]
    values += [[], [1], ["x"], [{}], {}, {"x": 1}, {"image": 1}, {"controlnet": {"args": 1}}]
    small = DOG | {"width": 16, "height": 16, "denoising_strength": 1}
    routes = [
        (TXT2IMG, payloads.Txt2Img, small | HIRES | {"hr_scale": 1}),
        (IMG2IMG, payloads.Img2Img, small | {"init_images": [picture], "mask": picture}),
        ("/sdapi/v1/extra-single-image", payloads.Extras, {"image": picture}),
        (TXT2IMG, payloads.Unit, {}),
    ]
    for path, kind, fields in routes:
        for name in [*kind.model_fields, *kind.NEUTRAL]:
            for value in rng.sample(values, 3):
                body = fields | {name: value} if fields else small | control(**{name: value})
                assert ask(url, path, body)[0] in (200, 400, 404), (name, value)
    assert not list(Path().iterdir())
