"""--mask-blur, --mask-padding and --outpaint, and what is said of a picture that is scaled down."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from ortdiffusion import Request
from ortdiffusion.errors import InputError
from ortdiffusion.runtime.source_image import SourceImage
from tests.support.measures import psnr
from tests.support.pictures import mask_of, photo
from tests.support.runs import watch

PICTURE = photo(100, 60)
MASK = mask_of(PICTURE.size, (30, 20, 60, 44))
QUICK = {"seed": 1, "steps": 2, "guidance": 1}


def levels(image):
    return np.asarray(image).astype(int)


@pytest.fixture(scope="module")
def dog(demo):
    return demo.generate("Draw a dog on blue", seed=1, steps=8).image


def test_blur_counts_the_pictures_pixels_whatever_size_the_mask_has(demo):
    def draw(**options):
        return demo.generate("a cat", image=PICTURE, **QUICK, **options).image

    soft = draw(mask=MASK, mask_blur=3)
    assert soft == draw(mask=MASK.filter(ImageFilter.GaussianBlur(3)))
    assert draw(mask=MASK, mask_blur=0) == draw(mask=MASK) != soft
    large = MASK.resize((400, 240), Image.Resampling.NEAREST)
    assert psnr(draw(mask=large, mask_blur=3), soft) > 50


def test_padding_draws_at_the_models_size_and_keeps_the_rest(demo, caplog):
    picture, box = photo(700, 500), (600, 400, 660, 470)
    options = {"image": picture, "mask": mask_of(picture.size, box), "mask_padding": 8, **QUICK}
    *steps, last = demo.stream("a cat", **options)
    result = last.result
    assert (result.request.width, result.request.height) == (128, 128) and not caplog.messages
    assert steps[0].preview(quick=True).size == result.image.size == picture.size
    assert (levels(result.image) != levels(picture)).any(2).sum() > 0.99 * 60 * 70
    kept = result.image.copy()
    kept.paste(picture.crop(box), box)
    assert kept == picture
    assert demo.generate(result.request).image == result.image
    assert demo.stream("a cat", width=64, **options).drawn_size == (64, 64)


def test_outpainting_finishes_the_dog(demo, dog):
    half = dog.crop((0, 0, 72, 128))
    result = demo.generate("Draw a dog on blue", image=half, outpaint="0,0,56,0", seed=2, steps=10)
    assert result.image.crop((0, 0, 72, 128)) == half and result.request.strength == 0.8
    start = SourceImage.of(result.request).image
    assert psnr(result.image, dog) > psnr(start, dog) + 10
    assert demo.generate(result.request).image == result.image


def test_the_margins_continue_the_pictures_colours(demo, dog):
    def error(**options):
        image = demo.generate("Draw a dog", image=dog, outpaint=(32, 16, 32, 16), **options).image
        return np.abs(np.median(levels(image)[-12:], (0, 1)) - dog.getpixel((2, 125))).max()

    assert error(seed=2, steps=10) < 20 < error(seed=2, steps=10, strength=1)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_the_seam_blends_inside_the_margins(mode):
    picture = Image.new(mode, (50, 40), (200,) * len(mode))
    request = Request("", image=picture, outpaint=(30, 0, 7, 21), mask_blur=9)
    source = SourceImage.of(request, keeps_alpha=mode == "RGBA")
    image = source.composite(Image.new(mode, (80, 56), "black"))
    assert image.size == (87, 61) and image.crop((30, 0, 80, 40)) == picture
    row = levels(image)[10, :, 0]
    assert (row[:21] == 0).all() and row[-1] == 0 and 0 < np.diff(row[:31]).max() < 30
    assert np.abs(levels(source.image) - 200).max() <= 2


def test_a_mask_adds_to_the_margins_and_may_cover_them(demo):
    def draw(mask):
        return demo.generate("a cat", image=PICTURE, mask=mask, outpaint="20,4,0,0", **QUICK).image

    image = draw(MASK.resize((200, 120), Image.Resampling.NEAREST))
    changed = (levels(image)[4:, 20:] != levels(PICTURE)).any(2)
    assert changed[20:44, 30:60].mean() > 0.99 and not changed[:, :28].any()
    assert draw(mask_of((120, 64), (50, 24, 80, 48))) == draw(MASK)


def test_a_mask_that_meets_a_margin_leaves_no_line_of_the_old_picture():
    picture, mask = Image.new("RGB", (40, 40), "white"), mask_of((40, 40), (20, 0, 40, 40))
    source = SourceImage.of(Request("", image=picture, mask=mask, outpaint="0,0,200,0"))
    assert not levels(source.composite(Image.new("RGB", (240, 40))))[:, 20:].any()


def test_outpainting_with_padding_draws_only_around_the_margin(demo):
    picture = photo(900, 100)
    result = demo.generate("a", image=picture, outpaint="0,0,60,0", mask_padding=40, **QUICK)
    assert result.latents.shape[2:] == (16, 16) and result.image.size == (960, 100)
    assert result.image.crop((0, 0, 900, 100)) == picture


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_blur": 4}, "`mask_blur` needs an image.*Add `image`, and `mask` or `outpaint`"),
        ({"mask_padding": 0, "image": PICTURE}, "`mask_padding` needs a part.*Add `mask`"),
        ({"mask_blur": 4, "image": PICTURE}, "`mask_blur` needs a part.*Add `mask`"),
        ({"outpaint": "8,0,0,0"}, r"`outpaint` needs an image.*Add `image`\."),
        ({"outpaint": "0,0,0,0", "image": PICTURE}, "Raise one"),
        ({"outpaint": "8000,0,100,0", "image": PICTURE}, "8200 x 60.*smaller margins"),
        ({"outpaint": "0,0,2,0", "image": PICTURE}, "no margin of `outpaint` is as wide as 8"),
        ({"image": PICTURE, "mask": MASK, "mask_blur": 40}, "or lower `mask_blur`"),
        ({"image": PICTURE, "mask": Image.new("L", (4, 4)), "mask_padding": 4}, "Paint white"),
    ],
)
def test_refused_before_any_work(demo, monkeypatch, options, message):
    monkeypatch.setattr(demo._pool, "observer", None)
    runs = watch(demo)
    with pytest.raises(InputError, match=message):
        demo.generate("a cat", **options)
    assert runs == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "The start image is scaled down from 400 x 100 to 256 x 64. `width`"),
        ({"mask": MASK}, "is enlarged again. `width` chooses another size, and `mask_padding`"),
        ({"mask": MASK, "mask_padding": 20}, "The masked region is scaled down from 164 x 100"),
        ({"outpaint": "0,0,0,300"}, "from 400 x 400 to 128 x 128"),
        ({"width": 64}, None),
        ({"image": photo(135, 135)}, None),
    ],
)
def test_the_caller_is_warned_of_scaling_down(demo, caplog, options, message):
    demo.stream("a cat", **{"image": photo(400, 100)} | options).close()
    warnings = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert [message in each for each in warnings] == [True] * bool(message)
