"""Images with an alpha channel."""

from PIL import Image, ImageChops, ImageFilter

_HALF = 128
# By the opacity around a pixel: how faint it may be before its colour counts as a leftover.
_TOO_FAINT = [max(level // 4, 3) for level in range(256)]


def on_white(image: Image.Image) -> Image.Image:
    return laid_on("white", image)


def laid_on(colour: str, image: Image.Image) -> Image.Image:
    """Return an RGBA image as it looks on that colour, in RGB. Any other is returned as it is."""
    if image.mode != "RGBA":
        return image
    flat = Image.new("RGB", image.size, colour)
    flat.paste(image, mask=image)
    return flat


def is_transparent(image: Image.Image) -> bool:
    """Return True if any pixel is over half transparent. A model's alpha is seldom quite opaque."""
    return image.mode == "RGBA" and any(image.getchannel("A").histogram()[:_HALF])


def blended(top: Image.Image, bottom: Image.Image, mask: Image.Image) -> Image.Image:
    """Return `top` where the mask is white, `bottom` where it is black, and a mix between."""
    plain = Image.composite(top, bottom, mask)
    if plain.mode != "RGBA":
        return plain
    # Mixed by their opacity, or the colour that a transparent pixel hides would show.
    mixed = Image.composite(top.convert("RGBa"), bottom.convert("RGBa"), mask).convert("RGBA")
    return Image.composite(mixed, plain, mask.point([0, *[255] * 254, 0]))


def with_hidden_colour_filled(image: Image.Image) -> Image.Image:
    """Return an RGBA image in RGB, with the nearest visible colours where it is transparent.

    Whatever was hidden there would otherwise seep into the edges of an enlargement.
    """
    alpha = image.getchannel("A")
    too_faint = alpha.filter(ImageFilter.MaxFilter(3)).point(_TOO_FAINT)
    is_visible = ImageChops.subtract(alpha, too_faint).point([0] + [255] * 255)
    colours = image.convert("RGB")
    if is_visible.getextrema() != (0, 255):
        return colours
    grown = Image.merge("RGBA", [*colours.split(), is_visible])
    for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
        grown = Image.composite(grown, grown.crop((x, y, x + image.width, y + image.height)), grown)
    # Pillow averages by opacity, so each halving spreads the visible colours twice as far.
    halved = with_hidden_colour_filled(grown.reduce(2))
    region = (0, 0, image.width / 2, image.height / 2)
    filled = halved.resize(image.size, Image.Resampling.BILINEAR, region)
    filled.paste(grown, mask=grown)
    return filled
