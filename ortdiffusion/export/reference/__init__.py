"""Running the source in torch and the export without it, and logging how far such runs are."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

log = logging.getLogger(__name__)

QUIET_SECONDS = 10.0  # the least between two lines
_QUIET_SHARE = 0.05  # of the time so far, so that an hour's work doesn't fill the screen


class ProgressLog:
    """A log of the share done and the time left. Each unit of work must take about as long."""

    def __init__(self, label: str, total: float = 1) -> None:
        self._label, self._total, self._done = label, total, 0.0
        self._start = self._last_line = time.monotonic()

    def reach(self, done: float) -> None:
        self._done, now = done, time.monotonic()
        elapsed, share = now - self._start, done / self._total
        if 0 < share < 1 and now - self._last_line >= max(QUIET_SECONDS, elapsed * _QUIET_SHARE):
            self._last_line, left = now, _time_text(elapsed * (1 - share) / share)
            log.info("  %s: %d%%, about %s left", self._label, 100 * share, left)

    @contextmanager
    def following(self, root: Any, work: float, calls: int) -> Iterator[None]:
        """Count this work as done, layer by layer, while a torch module is called so often."""
        layers = [m for m in root.modules() if getattr(m, "weight", None) is not None]
        end, step = self._done + work, work / calls / len(layers)

        def advance(*call: object) -> None:
            self.reach(min(self._done + step, end))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(advance))
            yield
        self.reach(end)


def _time_text(seconds: float) -> str:
    return f"{round(seconds / 60)} min" if seconds >= 100 else f"{5 * math.ceil(seconds / 5)} s"
