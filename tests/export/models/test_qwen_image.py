"""A small Qwen-Image 2.1 in fp32, against stock diffusers."""

import json
import re
import shutil

import diffusers
import numpy as np
import pytest
from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_shift

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import ExportError, InputError, ModelError
from ortdiffusion.export import ExportOptions, export_model
from ortdiffusion.export.contents import read_contents
from ortdiffusion.export.layers.tuned import CudaLayers
from ortdiffusion.export.models.qwen_image.transformer import QwenImageTransformer
from ortdiffusion.export.reference.examples import PROMPTS
from ortdiffusion.export.sources.checkpoint import Checkpoint, StoredTensor
from ortdiffusion.export.sources.source import open_folder
from ortdiffusion.manifest import Manifest
from ortdiffusion.onnxgraph.builder import Graph
from ortdiffusion.onnxgraph.editor import GraphEditor
from ortdiffusion.onnxgraph.files import store_weights, write_graph
from ortdiffusion.runtime.engine.providers import PROVIDERS
from tests.support import oracle, qwen_image
from tests.support.graphs import load_graph, session, shapes
from tests.support.measures import relative_error
from tests.support.paths import edit_json
from tests.support.pictures import photo
from tests.support.runs import as_if, watch, watch_loaded

SIZE = {"width": 96, "height": 64}
QUICK = {"seed": 1, "steps": 3, **SIZE}
UNCHECKED = {"precision": "fp32", "slim": False, "validate": "none"}
HALF = {"precision": "fp16"}
REFERENCE_AREA = "ortdiffusion.runtime.models.qwen_image._AREA"
CHINESE = "一只在草地上奔跑的狗"


@pytest.fixture(scope="module")
def source(small):
    return small(qwen_image.write)


@pytest.fixture(scope="module")
def folder(source, exported):
    return exported(source, precision="fp32", slim=False)


@pytest.fixture(scope="module")
def pipe(folder):
    with Pipeline(folder, provider="cpu") as pipeline:
        yield pipeline


def assert_matches(result, stock, **changes):
    assert result.image.mode == "RGBA"
    oracle.assert_matches(result, stock, qwen_image.call(stock, result.request) | changes)


def test_the_export_has_the_documented_graphs(folder):
    manifest = Manifest.read(folder)
    assert manifest.validation.graph_errors.keys() == manifest.parts.keys()
    assert max(manifest.validation.graph_errors.values()) <= 1e-4
    assert manifest.validation.image.latent_error <= 1e-4
    defaults = manifest.recipe.defaults
    assert (defaults.width, defaults.steps, defaults.guidance) == (1024, 40, 1)
    assert manifest.recipe.needs == ["text_encoder", "transformer", "vae_decoder"]
    assert manifest.parts["vision_encoder"].role == "vision"
    assert shapes(load_graph(folder, "transformer").graph.input) == {
        "hidden_states": ["batch", 16, "latent_height", "latent_width"],
        "timestep": ["batch"],
        "encoder_hidden_states": ["batch", "sequence", 32],
        "position": ["batch"],
        "keep": ["kept"],
        **{
            f"past.{n}.{kind}": ["batch", "past", 64] for n in range(3) for kind in ("key", "value")
        },
    }


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Draw a dog", {"width": 128, "height": 128}),
        ("", {"width": 32, "height": 32}),
        (CHINESE, SIZE | {"guidance": 4, "negative": "a cat"}),
        ("Make it winter", SIZE | {"reference": [photo(90, 70, mode="RGBA")], "guidance": 3}),
    ],
    ids=["plain", "empty", "guided", "a transparent reference"],
)
def test_matches_diffusers(pipe, source, prompt, options):
    assert_matches(pipe.generate(prompt, seed=1, steps=3, **options), qwen_image.cached(source))


def test_the_published_tokenizer_and_configs_match_diffusers(
    model_configs, tmp_path, monkeypatch, caplog
):
    source = qwen_image.write_published(model_configs, tmp_path / "qwen")
    stock, folder = qwen_image.load(source), export_model(source, "out", **UNCHECKED)
    assert Manifest.read(folder).parts["text_encoder"].tokenization.dropped == 14
    with Pipeline(folder, provider="cpu") as pipe:
        for prompt, options in (
            ("", {"width": 64, "height": 64}),
            (CHINESE, {"width": 160, "height": 32, "guidance": 4}),
            ("a dog " * 300, {"width": 32, "height": 96}),
        ):
            assert_matches(pipe.generate(prompt, seed=1, steps=3, **options), stock)
        monkeypatch.setattr(REFERENCE_AREA, 320 * 320)  # the full size is matched above
        references = [photo(64, 80), photo(70, 50, seed=1, mode="RGBA")]
        result = pipe.generate("Join them", reference=references, **QUICK)
        assert_matches(result, stock, output_resolution=320)
        assert "Left out" not in caplog.text
        # The template takes 22 of the 2048 tokens.
        result = pipe.generate("a" + " dog" * 2025 + " and a cat", **QUICK)
        assert "Left out: and a cat" in caplog.text
        assert_matches(result, stock, prompt="a" + " dog" * 2025)

    stock = qwen_image.load(qwen_image.make_published_turbo(model_configs, source))
    with Pipeline(export_model(source, "turbo", **UNCHECKED), provider="cpu") as pipe:
        result = pipe.generate(CHINESE, seed=1, **SIZE)
    assert result.request.steps == 8
    assert_matches(result, stock)


def test_turbo_has_its_own_steps_at_every_size(small, caplog):
    source = small(qwen_image.write_turbo)
    folder = export_model(source, "out", precision="fp32", slim=False, provider="cpu")
    assert Manifest.read(folder).validation.image.latent_error <= 1e-4
    assert "`steps`" not in caplog.text
    with Pipeline(folder, provider="cpu") as pipe:
        assert_matches(pipe.generate("a dog", **QUICK), qwen_image.cached(source))
    assert "`steps` has no effect" in caplog.text
    for size in ((32, 32), (2048, 2048)):
        np.testing.assert_allclose(oracle.flow_times(folder, size, 5), qwen_image.TURBO_TIMES, 1e-6)


@pytest.mark.parametrize("steps", [2, 4, 40])
@pytest.mark.parametrize("size", [(32, 32), (512, 768), (1024, 1024), (2048, 2048)])
def test_sigmas_match_at_each_size(folder, source, size, steps):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(source / "scheduler")
    mu = calculate_shift(size[0] * size[1] // 256, 256, 8192, 0.5, 0.9)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
    times = oracle.flow_times(folder, size, steps)
    np.testing.assert_allclose(times, scheduler.sigmas[:-1], rtol=1e-6, atol=2e-7)


def test_one_step_starts_from_noise_where_diffusers_gives_nan(pipe, source):
    stock = qwen_image.load(source)
    stock.scheduler.register_to_config(shift_terminal=None)
    assert_matches(pipe.generate("a dog", **QUICK | {"steps": 1}), stock)


def test_the_texts_keys_and_values_are_computed_once(folder):
    with Pipeline(folder, provider="cpu") as pipe:
        length, runs = pipe.encode("a dog")["prompt_embeds"].shape[1], watch(pipe)
        pipe.generate("a dog", count=2, **QUICK)
    first, *steps = (inputs for graph, inputs in runs if graph.startswith("transformer/"))
    assert first["encoder_hidden_states"].shape[1] == length - 1 and len(steps) == 6
    for inputs in steps:  # which read the last token again, and keep nothing
        assert inputs["encoder_hidden_states"].shape[1] == len(inputs["keep"]) == 1
        assert inputs["past.2.value"] is steps[0]["past.2.value"]
        assert inputs["past.2.value"].shape[1] == length
    assert not any(graph.startswith("vision_encoder/") for graph, _ in runs)


def test_many_requests_load_each_network_once(folder):
    with Pipeline(folder, provider="cpu", low_memory=True) as pipe:
        runs = watch_loaded(pipe)
        pipe.generate_many([Request(prompt, **QUICK) for prompt in ("a dog", "a cat")])
    parts = [part.name for part, _ in runs]
    assert parts == sorted(parts)  # as it happens, the order in which they run


def test_references_are_read_once_and_the_last_sets_the_size(folder, monkeypatch, caplog):
    monkeypatch.setattr(REFERENCE_AREA, 128 * 128)
    with Pipeline(folder, provider="cpu") as pipe:
        runs, references = watch(pipe), [photo(64, 64), photo(200, 50)]
        monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", "0.0001")
        # Their marker is only a word in a prompt.
        result = pipe.generate("a <|image_pad|>", reference=references, guidance=2, steps=2)
    assert result.image.size == (256, 64) and "use fewer of them" in caplog.text
    assert sum(graph.startswith("vision_encoder/") for graph, _ in runs) == 2
    calls = [inputs for graph, inputs in runs if graph.startswith("transformer/")]
    assert [each["timestep"][0] > 0 for each in calls] == [0, 0, 0, 1] * 2 + [1, 1]


def test_it_draws_without_the_vision_encoder(folder, pipe, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=lambda *_: ["vision_encoder"])
    with Pipeline(copy, provider="cpu") as partial:
        assert partial.generate("a dog", **QUICK).image == pipe.generate("a dog", **QUICK).image
        with pytest.raises(ModelError, match="has no vision_encoder"):
            partial.generate("a dog", reference=photo(64, 64))


def test_requests_that_do_not_suit_it(pipe):
    for options, message in (
        ({"width": 80}, "Use 64 or 96"),
        ({"clip_skip": 2}, "Leave out `clip_skip`"),
        ({"reference": photo(1000, 4)}, "neither side over 200 times"),
        ({"reference": photo(64, 64), **pipe.encode("a dog")}, "the prompt as text"),
    ):
        with pytest.raises(InputError, match=message):
            pipe.generate("a dog", **options)
    with pytest.raises(InputError, match="the prompt as text"):
        pipe.encode("a dog", reference=photo(64, 64))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("transformer/config.json", {"causal_condition": False}, "causal_condition=False"),
        ("transformer/config.json", {"patch_size": 2}, "patch_size=2"),
        ("vae/config.json", {"is_residual": False}, "is_residual=False"),
        ("vae/config.json", {"latents_std": [1]}, "16 numbers"),
        ("processor/preprocessor_config.json", {"image_std": [1, 1, 1]}, "image_std"),
        ("processor/tokenizer_config.json", {"chat_template": "a"}, "chat template"),
        *(
            ("model_index.json", {"sample_sigmas": times}, "must start at 1")
            for times in ([], [0.9, 0.5], [1, 0.5, 0.5], [1, 0], [1, "a"], 1)
        ),
    ],
)
def test_other_architectures_are_refused(source, tmp_path, file, change, message):
    source = shutil.copytree(source, tmp_path / "source")
    edit_json(source / file, **change)
    with pytest.raises(ModelError, match=message):
        export_model(source, "out", **UNCHECKED)


def test_the_published_names_load_with_none_missing_or_left_over(
    model_configs, checkpoint_keys, tmp_path
):
    qwen_image.copy_published(model_configs, tmp_path / "qwen")
    source, unread = open_folder(tmp_path / "qwen"), set()
    for path in (checkpoint_keys / "diffusers" / "qwen-image-2.1").iterdir():
        listed = (line.split()[:2] for line in path.read_text().splitlines())
        tensors = {n: StoredTensor(n, tuple(json.loads(s)), "float32", None) for n, s in listed}
        source.weights[path.stem] = Checkpoint(path.name, tensors)
        unread |= tensors.keys()
    for network in read_contents(source, ExportOptions()).networks.values():
        assert not network.weights._match.unexpected and not network.weights._match.is_converted
        unread -= {network.weights._match.tensors[name].key for name in network.shapes()}
    idle = {name for name in unread if not re.search(r"\.time_conv\.", name)}
    assert idle == {"lm_head.weight", "model.language_model.norm.weight"}


def test_validation_fails_a_graph_that_misreads_its_cache(source, monkeypatch):
    rotation = QwenImageTransformer._rotation

    def from_the_start(self, layers, *arguments):
        known = len(layers.graph.nodes)
        zero = layers.op("Mul", "position", 0.0)
        rotate = rotation(self, layers, *arguments)
        for node in layers.graph.nodes[known + 1 :]:
            node.input[:] = [zero if name == "position" else name for name in node.input]
        return rotate

    monkeypatch.setattr(QwenImageTransformer, "_rotation", from_the_start)
    with pytest.raises(ExportError, match="transformer differs from torch"):
        export_model(source, "out", only="transformer", precision="fp32", slim=False)


def test_a_static_graph_hides_each_rows_own_padding(source, pipe):
    with pytest.raises(InputError, match="Use one from"):
        export_model(source, "out", static=True, sequence_length=20, **UNCHECKED)
    options = {"static": True, "sequence_length": 48, "batch": 2, **SIZE, **UNCHECKED}
    folder = export_model(source, "out", **options)
    assert "vision_encoder" not in Manifest.read(folder).parts
    with Pipeline(folder, provider="cpu") as static:
        runs, request = watch(static), QUICK | {"guidance": 3}
        latents = static.generate("a dog", **request).latents
    assert relative_error(latents, pipe.generate("a dog", **request).latents) <= 1e-4
    rows = [inputs for graph, inputs in runs if graph.startswith("transformer/")][:2]
    both = {name: np.concatenate([row[name][:1] for row in rows]) for name in rows[0]}
    graph = session(folder / "transformer" / "model.onnx")
    apart = np.concatenate([graph.run(None, row)[0][:1] for row in rows])
    assert len(set(both["prompt_length"])) == 2
    assert relative_error(graph.run(None, both)[0], apart) <= 1e-5


@pytest.mark.parametrize(
    ("options", "bound"),
    [({}, 1e-5), ({"static": True, "sequence_length": 51, **SIZE}, 1e-5), (HALF, 1e-3)],
    ids=["dynamic", "static", "fp16"],
)
def test_the_keys_that_are_added_for_cuda_change_nothing(
    source, exported, monkeypatch, options, bound
):
    monkeypatch.setattr(REFERENCE_AREA, 64 * 64)
    monkeypatch.setitem(PROVIDERS, "cuda", PROVIDERS["cuda"])
    folder, edited = exported(source, **UNCHECKED | options), []
    replace_inputs = GraphEditor.replace_inputs
    monkeypatch.setattr(
        GraphEditor, "replace_inputs", lambda *given: edited.append(replace_inputs(*given))
    )
    request = QUICK | ({} if "static" in options else {"reference": [photo(64, 64)] * 2})
    latents = []
    for provider in ("cpu", as_if(PROVIDERS, "cuda")):
        assert not edited
        with Pipeline(folder, provider=provider) as pipeline:
            latents.append(pipeline.generate("a dog", **request).latents)
    assert edited and relative_error(*latents) <= bound


@pytest.mark.parametrize("part", ["vae_decoder", "vae_encoder", "vision_encoder"])
def test_channels_last_gives_the_same_results(source, folder, tmp_path, part):
    network = read_contents(open_folder(source), ExportOptions()).networks[part]
    graph = network.build(Graph(part, 20, False, for_cuda=True), network.odd_sizes, CudaLayers)
    write_graph(graph.to_model(), store_weights(graph.weights, None), tmp_path / "last.onnx")
    rng = np.random.default_rng(0)
    feeds = {
        name: network.reference.made_up_input(name, shape, rng)
        for name, shape in graph.inputs.items()
    }
    files = tmp_path / "last.onnx", folder / part / "model.onnx"
    assert relative_error(*(session(file).run(None, feeds)[0] for file in files)) <= 1e-5


def test_compare_matches_with_guidance(source, folder, cli):
    flags = "--steps", 2, "--guidance", 3, "--width", 64, "--height", 32, "--provider", "cpu"
    status, _, messages = cli("compare", source, "-m", folder, *flags)
    assert status == 0 and float(re.search(r"match at ([\d.]+|inf) dB", messages)[1]) >= 70


def test_one_part_is_exported_again_or_alone(source, folder, pipe, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    export_model(source, copy, only="vision_encoder", force=True, **UNCHECKED)
    assert Manifest.read(copy).parts.keys() == Manifest.read(folder).parts.keys()
    options = UNCHECKED | {"only": "text_encoder", "save_calibration": "saved"}
    alone = export_model(source / "text_encoder", "alone", **options)
    saved = dict(np.load(min((tmp_path / "saved" / "text_encoder").iterdir())))
    (states,) = session(alone / "text_encoder" / "model.onnx").run(None, saved)
    embeds = pipe.encode(PROMPTS[0])["prompt_embeds"]
    assert relative_error(states[:, -embeds.shape[1] :], embeds) <= 1e-5


def test_the_preset_exports_in_int8_and_saves_each_parts_inputs(
    source, hub, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("ortdiffusion.export.networks.transformer.TRAINED_SIZE", (64, 64))
    monkeypatch.setattr("ortdiffusion.export.networks.weights._ROWS_AT_A_TIME", 100)
    source = shutil.copytree(source, tmp_path / "source")
    notes = {"steps": 2, "guidance": 2}
    (source / "model_notes.json").write_text(json.dumps(notes))
    hub.repositories["Qwen/Qwen-Image-2.1"] = source
    (tmp_path / "prompts.txt").write_text("a dog")
    saving = "--save-calibration", "saved", "--calibration-prompts", "prompts.txt"
    status, _, messages = cli("export", "qwen-image-2.1", "--provider", "cpu", "--no-slim", *saving)
    assert status == 0 and "vision_encoder in int8: relative error" in messages
    (folder,) = (tmp_path / "models").iterdir()
    for part in Manifest.read(folder).parts:
        saved = dict(np.load(max((tmp_path / "saved" / part).iterdir())))
        assert np.isfinite(session(folder / part / "model.onnx").run(None, saved)[0]).all()
