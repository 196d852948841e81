"""ComfyUI's custom samplers and second prompts."""

import pytest

from ortdiffusion.interop.programs import read_graph


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


LINKS = {name: [name, 0] for name in ("positive", "negative", "sampler", "sigmas", "latent_image")}
GRAPH = {
    "model": node("CheckpointLoaderSimple", ckpt_name="turbo.safetensors"),
    "lora": node("LoraLoaderModelOnly", lora_name="ink.pt", strength_model=1, model=["model", 0]),
    "positive": node("CLIPTextEncode", text="a kite", clip=["model", 1]),
    "negative": node("CLIPTextEncode", text="blur", clip=["model", 1]),
    "latent_image": node("EmptyLatentImage", width=64, height=96, batch_size=1),
    "sampler": node("KSamplerSelect", sampler_name="lcm"),
    "sigmas": node("BasicScheduler", scheduler="simple", steps=6, denoise=1, model=["model", 0]),
    "run": node("SamplerCustom", **LINKS, model=["lora", 0], add_noise=True, noise_seed=5, cfg=2),
}
KARRAS = {"sigma_max": 14.614642, "sigma_min": 0.0291675, "rho": 7.0}


def test_sampler_custom_is_read_with_its_own_model():
    record = read_graph(GRAPH)
    request = record.request
    assert (request.prompt, request.negative) == ("a kite <lora:ink:0:1>", "blur")
    assert (request.seed, request.guidance, request.steps, request.height) == (5, 2, 6, 96)
    assert (request.sampler, request.schedule, record.model) == ("lcm", "simple", "turbo")
    assert not record.unhonoured


@pytest.mark.parametrize(
    ("sigmas", "schedule", "unhonoured"),
    [
        (node("KarrasScheduler", steps=4, **KARRAS), "karras", []),
        (node("KarrasScheduler", steps=4, **KARRAS | {"rho": 5}), "karras", ["rho"]),
        (node("AlignYourStepsScheduler", model_type="SDXL", steps=4, denoise=1.0), "ays", []),
        (node("BetaSamplingScheduler", steps=4, alpha=0.6, beta=0.7), "beta", ["beta"]),
        (node("SDTurboScheduler", steps=1, denoise=1), "trailing", []),
        (node("SDTurboScheduler", steps=4, denoise=1), "trailing", ["scheduler"]),
        (node("VPScheduler", steps=4), None, ["other nodes"]),
    ],
)
def test_a_schedulers_node(sigmas, schedule, unhonoured):
    record = read_graph(GRAPH | {"sigmas": sigmas})
    assert (record.request.schedule, list(record.unhonoured)) == (schedule, unhonoured)
    assert record.request.steps == sigmas["inputs"]["steps"]


def test_a_samplers_node_and_a_split_schedule():
    sampler = node("SamplerEulerAncestral", eta=0.5, s_noise=1.0)
    split = {"whole": GRAPH["sigmas"], "sigmas": node("SplitSigmas", step=3, sigmas=["whole", 0])}
    record = read_graph(GRAPH | split | {"sampler": sampler})
    assert (record.request.sampler, record.request.steps) == ("euler-a", 6)
    assert record.unhonoured == {"eta": "0.5", "other nodes": "SplitSigmas"}


@pytest.mark.parametrize(
    ("side", "encoder", "unhonoured"),
    [
        ("positive", node("CLIPTextEncodeSDXL", text_g="a kite", text_l="a kite"), {}),
        (
            "positive",
            node("CLIPTextEncodeSDXL", text_g="a", text_l="a", width=64, height=4096, crop_w=0),
            {"SDXL's height": "4096"},
        ),
        (
            "negative",
            node("CLIPTextEncodeSDXL", text_g="blur", text_l="grain"),
            {"negative text_l": "grain"},
        ),
        (
            "positive",
            node("CLIPTextEncodeFlux", t5xxl="a kite", clip_l="", guidance=3),
            {"positive clip_l": "(empty)"},
        ),
    ],
)
def test_what_only_an_encoders_node_states_is_listed(side, encoder, unhonoured):
    assert read_graph(GRAPH | {side: encoder}).unhonoured == unhonoured
