"""`ortdiffusion doctor`."""

import os
from collections.abc import Iterator

from ortdiffusion import __version__
from ortdiffusion.cli.display import print_rows
from ortdiffusion.errors import SetupError, size_text


def doctor() -> None:
    """Check the installation, and draw a test image."""
    rows = []
    try:
        for row in _findings():
            rows.append(row)
    finally:  # what was found before a fault helps to explain it
        print_rows(rows)


def _findings() -> Iterator[tuple[str, str]]:
    import importlib.metadata
    import platform

    from ortdiffusion import Pipeline
    from ortdiffusion.export.libraries import LIBRARIES
    from ortdiffusion.runtime import catalog, memory, providers

    yield (
        "ortdiffusion",
        f"{__version__}, Python {platform.python_version()}, {platform.platform()}",
    )
    yield "Models", f"{len(catalog.local_exports())} in {catalog.models_folder().absolute()}"
    free = memory.free_host_memory()
    yield "Free memory", "unknown" if free is None else size_text(free)
    try:
        yield "Export", ", ".join(f"{n} {importlib.metadata.version(n)}" for n in LIBRARIES)
    except importlib.metadata.PackageNotFoundError:
        yield "Export", "not installed; the [export] extra adds it"
    yield "ONNX Runtime", providers.onnxruntime().__version__
    yield (
        "Telemetry",
        "off" if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else "on, by your setting",
    )
    for provider in providers.PROVIDERS.values():
        state = "not installed"
        if providers.is_installed(provider):
            try:
                providers.check_starts(provider)
                state = "works"
            except SetupError as error:
                state = str(error)
        yield f"Provider {provider.name}", state
    with Pipeline(catalog.DEMO) as pipeline:
        seconds = pipeline.generate("Draw a dog", steps=2).timings["total"]
    yield "Test image", f"drawn on {pipeline.provider} in {seconds:.1f} s"
