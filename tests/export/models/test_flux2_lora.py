"""LoRAs for FLUX.2-klein, in each trainer's style."""

import pytest
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError
from ortdiffusion.export import export_model
from tests.support import flux2, oracle
from tests.support.single_files import as_black_forest, tensors_in
from tests.support.trainers import (
    assert_merges,
    assert_wrapped_in_both_namings,
    read_for,
    train,
    write_published_lora,
)
from tests.support.transformer_files import KLEIN_9B, published_configs

REQUEST = {"seed": 1, "steps": 2, "width": 48, "height": 32}


@pytest.fixture(scope="module")
def source(small):
    return small(flux2.write)


@pytest.fixture(scope="module")
def tensors(source):
    return tensors_in(source / "transformer")


@pytest.mark.parametrize(
    ("listing", "name", "count"),
    [("4b-kohya", "flux2-klein", 23), ("9b-simpletuner-lokr", KLEIN_9B, 14)],
)
def test_published_keys_fit_their_own_size(checkpoint_keys, model_configs, listing, name, count):
    file = write_published_lora(checkpoint_keys / "loras" / f"flux2-klein-{listing}.part.txt")
    lora = read_for(published_configs(model_configs, name), file)
    assert (len(lora.changes["transformer"]), lora.warnings) == (count, [])
    other = published_configs(model_configs, "flux2-klein" if name == KLEIN_9B else KLEIN_9B)
    with pytest.raises(InputError, match="with the model that it was trained on"):
        read_for(other, file)
    with pytest.raises(InputError, match=r"made for FLUX\.2"):
        read_for(model_configs / "z-image-turbo", file)


@pytest.mark.parametrize(
    ("style", "kind", "rename"),
    [
        ("kohya", "lora", as_black_forest),
        ("kohya", "lokr", as_black_forest),
        ("kohya", "inputs", as_black_forest),
        ("kohya", "outputs", as_black_forest),
        ("ai-toolkit", "lora", as_black_forest),
        ("ai-toolkit", "lora", dict),
        ("diffusers", "lora", dict),
        ("onetrainer", "inputs", dict),
        ("simpletuner", "lokr", dict),
    ],
)
def test_each_style_is_merged_as_by_hand(source, tensors, style, kind, rename):
    assert_merges(source, *train(tensors, style, kind, rename))


def test_at_run_time_and_baked_in(source, tensors, exported):
    stock, folder = flux2.load(source), exported(source, precision="fp32", slim=False)

    def assert_matches(pipe, **options):
        result = pipe.generate("a dog", **options, **REQUEST)
        oracle.assert_matches(result, stock, flux2.call(stock, result.request))

    with Pipeline(folder, provider="cpu") as pipe:
        for kind in ("lokr", "outputs", "lora"):
            lora, merged = train(tensors, "kohya", kind, as_black_forest)
            save_file(lora, f"{kind}.safetensors")
            stock.transformer.load_state_dict(merged)
            assert_matches(pipe, lora=f"{kind}.safetensors")
    # The same weights again, from a single file.
    save_file(as_black_forest(tensors), "klein.safetensors")
    options = {"config": source, "precision": "fp32", "slim": False, "validate": "none"}
    baked = export_model("klein.safetensors", "out", lora="lora.safetensors", **options)
    with Pipeline(baked, provider="cpu") as pipe:
        assert_matches(pipe)


def test_random_wrappers_give_the_same_pixels(source, tensors, exported, caplog):
    folder = exported(source, precision="fp32", slim=False)
    assert_wrapped_in_both_namings(folder, tensors, as_black_forest, caplog)


def test_single_blocks_of_flux1_are_not_taken_for_double_ones(source, tensors):
    def name_of(layer):
        return layer.endswith("attn.to_q") and f"lycoris_single_{layer.replace('.', '_')}"

    save_file(train(tensors, (name_of, "lora_down", "lora_up", 1))[0], "a.safetensors")
    with pytest.raises(InputError, match=r"made for FLUX\.1"):
        read_for(source, "a.safetensors")
