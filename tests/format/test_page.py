"""The parts of docs/format.md that the Node client leaves out, in numpy and ONNX Runtime alone."""

import dataclasses
import inspect
import re

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from ortdiffusion import Pipeline, manifest
from ortdiffusion.runtime.library import DEMO_FOLDER
from tests.support.measures import relative_error
from tests.support.paths import ROOT, read_json
from tests.support.pictures import photo

torch = pytest.importorskip("torch")
from tests.support import flux, flux2  # noqa: E402
from tests.support.graphs import session  # noqa: E402

PROMPT, WIDTH, HEIGHT, STEPS = "a dog! on blue", 80, 48, 5
REQUEST = {"seed": 1, "width": WIDTH, "height": HEIGHT, "steps": STEPS}
QUICK = {"target": "portable", "slim": False, "validate": "none"}


def test_the_page_names_every_key_of_the_manifest():
    page = (ROOT / "docs" / "format.md").read_text("utf-8")
    section = page[page.index("## The manifest") : page.index("## Info as JSON")]
    classes = (each for _, each in inspect.getmembers(manifest, dataclasses.is_dataclass))
    keys = {field.name for each in classes for field in dataclasses.fields(each)}
    assert "sigmas" in keys and keys - set(re.findall(r"`(\w+)`", section)) == set()


class Client:
    def __init__(self, folder):
        stated = read_json(folder / "ortdiffusion.json")
        self.folder, self.parts, self.recipe = folder, stated["parts"], stated["recipe"]
        self.training, self.table = self.recipe["training"], self.recipe["training"]["sigmas"]
        self.sessions = {part: session(folder / part / "model.onnx") for part in self.parts}
        self.generator = torch.Generator().manual_seed(REQUEST["seed"])

    def noise(self):
        return torch.randn(1, 4, HEIGHT // 8, WIDTH // 8, generator=self.generator).numpy()

    def run(self, part, output, **inputs):
        typed = {n: np.asarray(v, "i4" if n == "input_ids" else "f4") for n, v in inputs.items()}
        return self.sessions[part].run([output], typed)[0]

    def encode(self, part, output, text):
        rules = self.parts[part]["tokenization"]
        tokenizer = Tokenizer.from_file(str(self.folder / rules["folder"] / "tokenizer.json"))
        ids = tokenizer.encode(rules["prefix"] + text + rules["suffix"]).ids
        padding = [rules["pad_id"]] * (rules["length"] - len(ids))
        return self.run(part, output, input_ids=[ids + padding])

    def sd_inputs(self, text):
        return {"encoder_hidden_states": self.encode("text_encoder", "last_hidden_state", text)}

    def xl_inputs(self, text, last_ids):
        encoders = [part for part in self.recipe["needs"] if self.parts[part]["tokenization"]]
        states = [self.encode(part, "penultimate_hidden_state", text) for part in encoders]
        return {
            "encoder_hidden_states": np.concatenate(states, -1),
            "text_embeds": self.encode("text_encoder_2", "text_embeds", text),
            "time_ids": [[HEIGHT, WIDTH, 0, 0, *last_ids]],
        }

    def source(self, pixels):
        encoded = self.run("vae_encoder", "latent_parameters", sample=pixels)
        mean, log_variance = np.split(encoded, 2, 1)
        sampled = mean + np.exp(log_variance.clip(-30, 20) / 2) * self.noise()
        return (sampled - self.recipe["latents"]["shift"]) * self.recipe["latents"]["scale"]

    def sigmas(self, t):
        return [*np.interp(t, range(len(self.table)), self.table), 0]

    def leading(self):
        return np.arange(STEPS)[::-1] * (len(self.table) // STEPS) + self.training["steps_offset"]

    def clean(self, x, t, sigma, rows, g=0, channels=()):
        c = 1 / np.hypot(sigma, 1)
        step = {"sample": np.concatenate([c * x, *channels], 1), "timestep": [t]}
        outputs = [self.run("unet", "out_sample", **step, **row) for row in rows]
        output = outputs[-1] + g * (outputs[0] - outputs[-1])
        is_v = self.training["prediction"] == "v"
        return c**2 * x - c * sigma * output if is_v else x - sigma * output

    def euler(self, x, t, sigma, steps, *conditions):
        for i in steps:
            clean = self.clean(x, t[i], sigma[i], *conditions)
            x = clean + (x - clean) * sigma[i + 1] / sigma[i]
        return x


def assert_ours(x, folder, refiner=None, **options):
    with Pipeline(folder, refiner=refiner, provider="cpu") as pipe:
        assert relative_error(x, pipe.generate(PROMPT, **REQUEST, **options).latents) <= 1e-4


def picture():
    levels = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    return Image.fromarray(levels), levels.transpose(2, 0, 1)[None] / 127.5 - 1


@pytest.mark.parametrize(
    ("curve", "there", "back"),
    [("karras", lambda s: s ** (1 / 7), lambda s: s**7), ("exponential", np.log, np.exp)],
)
def test_an_image_to_start_from_a_curve_and_a_clip_skip(curve, there, back):
    client, (image, pixels) = Client(DEMO_FOLDER), picture()
    total = len(client.table)
    ends = client.sigmas(np.round(total - np.array([0, STEPS - 1]) * total / STEPS) - 1)
    sigma = back(np.linspace(there(ends[0]), there(ends[1]), STEPS))
    t = np.interp(np.log(sigma), np.log(client.table), range(total))
    states = (client.encode("text_encoder", "normed_hidden_states", text) for text in (PROMPT, ""))
    rows = [{"encoder_hidden_states": each[:, -2]} for each in states]
    k = STEPS - int(STEPS * 0.7)
    x = client.source(pixels) + sigma[k] * client.noise()
    x = client.euler(x, t, [*sigma, 0], range(k, STEPS), rows, 3)
    assert_ours(x, DEMO_FOLDER, image=image, strength=0.7, schedule=curve, guidance=3, clip_skip=2)


def test_an_inpainting_model(small, exported):
    client, (image, pixels) = Client(exported(small("inpaint"), **QUICK)), picture()
    mask = np.zeros((1, 1, HEIGHT, WIDTH), bool)
    mask[..., 5:30, 17:60] = True
    sigma = client.sigmas(t := client.leading())
    x = client.noise() * np.hypot(sigma[0], 1)
    channels = mask[..., ::8, ::8], client.source(pixels * ~mask)
    x = client.euler(
        x, t, sigma, range(STEPS), list(map(client.sd_inputs, (PROMPT, ""))), 3, channels
    )
    options = {"sampler": "euler", "schedule": "leading", "guidance": 3}
    assert_ours(x, client.folder, image=image, mask=Image.fromarray(mask[0, 0]), **options)


def test_an_lcm(small, exported):
    client = Client(exported(small("lcm"), **QUICK))
    half = client.recipe["conditioning"]["guidance_embedding_width"] // 2
    angles = 1000 * (1.5 - 1) * 10000 ** (-np.arange(half) / (half - 1))
    row = client.sd_inputs(PROMPT) | {"timestep_cond": [[*np.sin(angles), *np.cos(angles)]]}
    known = client.training["lcm_steps"]
    t = (known - np.arange(STEPS) * known // STEPS) * (len(client.table) // known) - 1
    sigma = client.sigmas(t)
    x = client.noise() * np.hypot(sigma[0], 1)
    for i, s in enumerate(t * client.training["lcm_timestep_scale"]):
        clean, c = client.clean(x, t[i], sigma[i], [row]), 1 / np.hypot(sigma[i], 1)
        x = clean * s / np.sqrt(s**2 + 0.25) + c * x * 0.25 / (s**2 + 0.25)
        x += sigma[i + 1] * client.noise()
    assert_ours(x, client.folder, guidance=1.5)


def test_a_refiner(small, exported):
    base, refiner = Client(exported(small("sdxl"))), Client(exported(small("refiner"), **QUICK))
    sigma, texts = base.sigmas(t := base.leading()), (PROMPT, "a cat")
    handover = sum(t >= round(len(base.table) * (1 - 0.6)))
    rows = [base.xl_inputs(text, [HEIGHT, WIDTH]) for text in texts]
    x = base.euler(base.noise() * np.hypot(sigma[0], 1), t, sigma, range(handover), rows, 3)
    scores = refiner.recipe["conditioning"]["aesthetic_scores"]
    rows = [refiner.xl_inputs(text, [score]) for text, score in zip(texts, scores, strict=True)]
    x = refiner.euler(x, t, sigma, range(handover, STEPS), rows, 3)
    assert_ours(x, base.folder, refiner.folder, negative="a cat", guidance=3, refiner_start=0.6)


@pytest.mark.parametrize("write", [flux2.write_base, flux.write], ids=["flux2", "flux"])
def test_flux(small, exported, write):
    client = Client(exported(small(write), precision="fp32", **QUICK))
    space, interface = client.recipe["latents"], client.parts["transformer"]["interface"]
    side, is_klein = interface["patch_size"], "text_encoder_2" not in client.parts

    def tokens(latents, frame):
        squares = torch.pixel_unshuffle(torch.tensor(latents), side).numpy()
        places = [(frame, *at, 0)[: interface["img_ids"]] for at in np.ndindex(squares.shape[2:])]
        return squares.reshape(len(squares[0]), -1).T, places

    def prompt_inputs(text):
        encoder = "text_encoder" if is_klein else "text_encoder_2"
        inputs = {"encoder_hidden_states": client.encode(encoder, "prompt_embeds", text)}
        if not is_klein:
            inputs["pooled_projections"] = client.encode("text_encoder", "pooler_output", text)
            inputs["guidance"] = [3]
        return inputs

    shape = (1, space["channels"], HEIGHT // space["downscale"], WIDTH // space["downscale"])
    x, ids = tokens(torch.randn(shape, generator=client.generator).numpy(), 0)
    appended, options = x[:0], {"guidance": 3}
    if is_klein:
        options["reference"] = photo(64, 80)
        pixels = np.asarray(options["reference"]).transpose(2, 0, 1)[None] / 127.5 - 1
        appended, more = tokens(client.run("vae_encoder", "latent_sample", sample=pixels), 10)
        ids += more

    dynamic = client.training["dynamic_shift"]
    line = dynamic["intercept"] + dynamic["slope"] * len(x)
    if few := dynamic["few_steps"]:
        share = (few["many_steps"] - STEPS) / (few["many_steps"] - few["steps"])
        line += share * (few["intercept"] + few["slope"] * len(x) - line)
    u, shift = np.arange(STEPS, -1, -1) / STEPS, np.exp(line)
    t = shift * u / (1 + (shift - 1) * u)
    rows = list(map(prompt_inputs, [PROMPT, ""] if is_klein else [PROMPT]))
    for i in range(STEPS):
        step = {"hidden_states": [[*x, *appended]], "timestep": [t[i]], "img_ids": [ids]}
        outputs = [client.run("transformer", "sample", **step, **row)[0, : len(x)] for row in rows]
        x = x + (t[i + 1] - t[i]) * (outputs[-1] + 3 * (outputs[0] - outputs[-1]))
    squares = torch.tensor(x.T).reshape(1, -1, shape[2] // side, shape[3] // side)
    assert_ours(torch.pixel_shuffle(squares, side).numpy(), client.folder, **options)
