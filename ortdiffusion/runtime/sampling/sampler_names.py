"""What the web UI calls our samplers and schedules."""

from ortdiffusion.runtime.sampling.schedules import CURVES

SAMPLER_TITLES = {
    "pndm": "PLMS",
    "ddim": "DDIM",
    "euler": "Euler",
    "euler-a": "Euler a",
    "heun": "Heun",
    "lms": "LMS",
    "dpmpp-2m": "DPM++ 2M",
    "dpmpp-2m-sde": "DPM++ 2M SDE",
    "unipc": "UniPC",
    "lcm": "LCM",
}
SCHEDULE_TITLES = {
    "linspace": "Uniform",
    "trailing": "SGM Uniform",
    "leading": "DDIM",
    "karras": "Karras",
    "exponential": "Exponential",
}


def own_name(given: str, titles: dict[str, str]) -> str:
    """Return our name for ours or the web UI's, in any case. An unknown one stays as it is."""
    folded = " ".join(given.lower().split())
    return next((name for name, title in titles.items() if folded in (name, title.lower())), given)


def sampler_and_schedule(given: str) -> tuple[str, str | None]:
    """Split a name such as "DPM++ 2M Karras", which may end in that of a schedule."""
    start, _, end = " ".join(given.split()).rpartition(" ")
    if end.lower() in CURVES and (sampler := own_name(start, SAMPLER_TITLES)) in SAMPLER_TITLES:
        return sampler, end.lower()
    return own_name(given, SAMPLER_TITLES), None
