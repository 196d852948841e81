"""An app's own filter, and what becomes of the images that it flags."""

import numpy as np
import pytest
from PIL import Image

from ortdiffusion import Pipeline, Request
from ortdiffusion.errors import FlaggedError, GenerationError, InputError

QUICK = {"steps": 2, "width": 64, "height": 64}


@pytest.fixture(scope="module")
def plain(demo):
    return demo.generate("a dog", seed=1, count=3, **QUICK)


def flagging(*images):
    return lambda image: any(image.tobytes() == each.tobytes() for each in images)


def test_a_flagged_image_is_left_out_and_the_others_keep_their_records(demo, plain, caplog):
    result = demo.generate(plain.request, safety_filter=flagging(plain.images[1]))
    assert (result.seeds, result.flagged_seeds) == ([1, 3], [2])
    assert "seed 2 was flagged" in caplog.text
    assert np.array_equal(result.latents, plain.latents[[0, 2]])
    assert [result.to_bytes(index=n) for n in (0, 1)] == [plain.to_bytes(index=n) for n in (0, 2)]
    with pytest.raises(InputError, match="from 0 to 1"):
        result.save("third.png", 2)


def test_a_filter_that_flags_nothing_changes_nothing(demo, plain):
    def shrinking(image):
        image.thumbnail((8, 8))
        return np.bool_(False)

    result = demo.generate(plain.request, safety_filter=shrinking)
    assert (result.seeds, result.flagged_seeds) == (plain.seeds, [])
    assert all(result.to_bytes(index=n) == plain.to_bytes(index=n) for n in range(3))
    assert result.timings.keys() - plain.timings.keys() == {"check"}


def test_a_request_with_no_image_left_is_an_error(plain):
    requests = [Request("a dog", seed=seed, **QUICK) for seed in (1, 3)]
    with Pipeline("demo", provider="cpu", safety_filter=flagging(*plain.images[:2])) as pipe:
        flagged, passed = pipe.generate_many(requests)
        assert isinstance(flagged, FlaggedError) and (flagged.seeds, passed.seeds) == ([1], [3])
        with pytest.raises(FlaggedError, match="seeds 1, 2, 3 were flagged") as caught:
            pipe.generate(plain.request, safety_filter=flagging(plain.images[2]))
        assert caught.value.seeds == [1, 2, 3]
        assert pipe.generate(plain.request).seeds == [3]


def test_no_preview_shows_an_image_that_has_not_passed(demo, plain, caplog):
    *early, last = demo.stream(plain.request, safety_filter=flagging(plain.images[2]))
    assert len(early) == 5 and not any(step.has_preview for step in early)
    for preview in (step.preview(quick=quick) for step in early for quick in (True, False)):
        assert preview.getcolors() == [(64 * 64, (128, 128, 128))]
    assert caplog.text.count("plain grey") == 1
    assert last.has_preview and last.preview().tobytes() == plain.images[1].tobytes()
    assert all(step.has_preview for step in demo.stream(plain.request))


def test_the_filter_sees_an_inpainted_image_as_it_would_be_given_out(demo):
    files = {"image": Image.new("RGB", (70, 90), "red"), "mask": Image.linear_gradient("L")}
    request = Request("a dog", steps=2, seed=1, **files)
    steps = demo.stream(request, safety_filter=flagging(demo.generate(request).image))
    assert next(steps).preview().size == (70, 90)
    with pytest.raises(FlaggedError):
        next(steps)


@pytest.mark.parametrize(
    ("safety_filter", "message"),
    [
        (lambda image: 1 / 0, "raised ZeroDivisionError"),
        (lambda image: next(iter(())), "raised StopIteration"),
        (lambda image: None, "returned a NoneType"),
        (lambda image: 0.0, "returned a float"),
    ],
)
def test_a_broken_filter_lets_nothing_through(demo, safety_filter, message):
    with pytest.raises(GenerationError, match=message):
        demo.generate("a dog", safety_filter=safety_filter, **QUICK)


def test_what_cannot_be_a_filter_is_refused_at_once(demo):
    async def waiting(image):
        return False

    with pytest.raises(InputError, match="not an async one"):
        Pipeline("demo", safety_filter=waiting)
    with pytest.raises(InputError, match="not a bool"):
        demo.stream("a dog", safety_filter=False)
