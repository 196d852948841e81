"""The demo's training data: Noto Color Emoji on plain backgrounds, with captions."""

import random
import unicodedata
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")  # Debian: fonts-noto-color-emoji
FONT_SIZE = 109  # a bitmap font: this is the only size it has
SIDE = 128
GLYPH_SIDE = 112

EMOJI = "🐕🐈🦊🐼🐸🐧🐢🐙🐳🦋🦉🐟🍎🍌🍓🍉🥕🍄🌵🌻🌷🔥🌈🚀🚗⛵🏠🎈🎸👑🤖👻🍩🍔🎃🔔"
BACKGROUNDS: dict[str, Colour] = {
    "white": (255, 255, 255),
    "blue": (150, 200, 250),
    "green": (170, 225, 160),
    "pink": (250, 190, 210),
}

_PHRASES = ("draw {a}", "draw {a}", "{a}", "{bare}", "a picture of {a}", "a photo of {a}",
            "please draw me {a}", "an emoji of {a}", "a cute {bare}", "the {bare}")  # fmt: skip
_PLACES = (" on a {} background", " on {}", ", {} background")
_SHORT_NAMES = {
    "red apple": "apple",
    "spouting whale": "whale",
    "automobile": "car",
    "house building": "house",
    "jack-o-lantern": "pumpkin",
}


def unicode_name(emoji: str) -> str:
    return unicodedata.name(emoji).lower()


def subject(emoji: str) -> str:
    """The everyday word for an emoji: "fox" for FOX FACE."""
    name = unicode_name(emoji)
    return _SHORT_NAMES.get(name, name.removesuffix(" face"))


def caption(emoji: str, background: str, rng: random.Random) -> str:
    """One way to ask for this picture. Half of the captions leave the background open."""
    name = rng.choice((subject(emoji), subject(emoji), unicode_name(emoji)))
    article = "an" if name[0] in "aeiou" and rng.random() < 0.5 else "a"
    text = rng.choice(_PHRASES).format(a=f"{article} {name}", bare=name)
    if rng.random() < 0.5:
        text += rng.choice(_PLACES).format(background)
    return text + rng.choice(("", "", "", ".", "!"))


@cache
def _glyph(emoji: str) -> Image.Image:
    canvas = Image.new("RGBA", (136, 136))
    font = ImageFont.truetype(FONT, FONT_SIZE)
    ImageDraw.Draw(canvas).text((0, 4), emoji, font=font, embedded_color=True)
    return canvas.resize((GLYPH_SIDE, GLYPH_SIDE), Image.Resampling.LANCZOS)


def render(emoji: str, colour: Colour, shift: tuple[int, int] = (0, 0)) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), colour)
    margin = (SIDE - GLYPH_SIDE) // 2
    picture.paste(_glyph(emoji), (margin + shift[0], margin + shift[1]), _glyph(emoji))
    return picture
