"""What diffusers' pipelines assume, and no config states."""

STEPS = 50
GUIDANCE = {"sd": 7.5, "sdxl": 5.0, "z-image": 5.0}
AESTHETIC_SCORES = [6.0, 2.5]  # the prompt's, then the negative prompt's


def lcm_steps_and_guidance(is_embedded: bool) -> tuple[int, float]:
    return 4, 8.5 if is_embedded else 1.0


def clip_layers_removed(layers: int | None) -> int:
    """SD 2's encoder is published with 23 of its 24."""
    return int(layers == 23)
