"""The CPU's working memory: one arena for all graphs, since they run one after another."""

import contextlib
import functools
from typing import Any

import numpy as np

from ortdiffusion.runtime.providers.selection import PROBE_MODEL, onnxruntime, open_session
from ortdiffusion.runtime.providers.table import PROVIDERS

# Weights would pin an arena's regions, and be rounded up to their sizes.
WEIGHTS_APART = {"session.use_device_allocator_for_initializers": "1"}
SHRINKAGE = "memory.enable_memory_arena_shrinkage"  # a run's option, which names arenas
# By default a value may take a free chunk that is 128 MB too large, which raises the peak.
_CONFIG = {"max_dead_bytes_per_chunk": 1 << 20}


def sharing() -> dict[str, str]:
    """Return the config entries of a session that uses it."""
    _register()
    return {"session.use_env_allocators": "1", **WEIGHTS_APART}


def shrink() -> None:
    """Give back the regions that are free. ONNX Runtime does that only at the end of a run."""
    run_options = onnxruntime().RunOptions()
    run_options.add_run_config_entry(SHRINKAGE, "cpu:0")
    _probe().run(None, {"x": np.zeros(1, np.float32)}, run_options)


@functools.cache
def _register() -> None:
    ort = onnxruntime()
    arena, default = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
    with contextlib.suppress(RuntimeError):  # the application has registered its own
        ort.create_and_register_allocator(
            ort.OrtMemoryInfo("Cpu", arena, 0, default), ort.OrtArenaCfg(_CONFIG)
        )


@functools.cache
def _probe() -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    for name, value in sharing().items():
        options.add_session_config_entry(name, value)
    return open_session(PROBE_MODEL, PROVIDERS["cpu"], options)
