"""Keeping diffusers and transformers quiet."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import diffusers
import transformers


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Their notices are about loading and deprecations, which a user of ours can't act on."""
    logs = (diffusers.utils.logging, transformers.utils.logging)
    before = [(each.get_verbosity(), each.is_progress_bar_enabled()) for each in logs]
    for each in logs:
        each.set_verbosity_error()
    # transformers' own switch would hide the hub's download bars too.
    hook = logs[1].set_tqdm_hook(lambda make, args, named: make(*args, **named | {"disable": True}))
    logs[0].disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for each, (verbosity, _) in zip(logs, before, strict=True):
            each.set_verbosity(verbosity)
        logs[1].set_tqdm_hook(hook)
        if before[0][1]:
            logs[0].enable_progress_bar()
