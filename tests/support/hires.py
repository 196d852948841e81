"""What it means for --hires to equal its two steps done by hand."""

import numpy as np
from PIL import Image


def assert_as_by_hand(pipe, prompt, hires, enlarge=lambda image: image, **options):
    """`hires` has the options of --hires. Returns its result."""
    result = pipe.generate(prompt, **options, **hires)
    first, request = pipe.generate(prompt, **options), result.request
    width, height = result.image.size
    assert width > first.image.width
    again = {"steps": request.hires_steps, "strength": request.hires_strength}
    again |= {"width": width, "height": height, "count": 1, "latents": None}
    for n, seed in enumerate(first.seeds):
        large = enlarge(first.images[n]).resize((width, height), Image.Resampling.LANCZOS)
        second = pipe.generate(prompt, **options | again | {"image": large, "seed": seed})
        assert second.image == result.images[n] and np.asarray(second.image).std() > 5
        assert np.array_equal(second.latents[0], result.latents[n])
    return result
