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
CANVAS_SIDE = 148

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
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT, FONT_SIZE)


def render(emoji: str, colour: Colour, shift: tuple[int, int] = (0, 0)) -> Image.Image:
    canvas = Image.new("RGB", (CANVAS_SIDE, CANVAS_SIDE), colour)
    centre = (CANVAS_SIDE // 2 + shift[0], CANVAS_SIDE // 2 + shift[1])
    ImageDraw.Draw(canvas).text(centre, emoji, font=_font(), anchor="mm", embedded_color=True)
    return canvas.resize((SIDE, SIDE), Image.Resampling.LANCZOS)
