"""Too little disk or memory, with the real sizes: the configs are enough to know."""

import shutil
from pathlib import Path

import pytest

from ortdiffusion import Pipeline
from ortdiffusion.errors import ExportError, InputError, OutOfMemoryError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest


@pytest.fixture
def free_disk(monkeypatch):
    def limit(size):
        usage = shutil.disk_usage(".")._replace(free=size)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    return limit


@pytest.mark.parametrize(
    ("disk", "memory", "options", "message"),
    [
        (15, 64, {"precision": "fp32"}, r"needs 40\.\d GB of disk.*precision=.int8.` would fit"),
        (10, 64, {}, r"int8 export needs 11\.4 GB of disk.*precision=.int4.` would fit"),
        (1, 64, {}, "No precision would fit"),
        (99, 16, {"precision": "fp32"}, r"24\.6 GB of memory.*precision=.int8.` would fit"),
        (99, 6, {}, "memory to run on cpu, and 6.0 GB is free. `precision=.int4.` would fit"),
        (99, 16, {"target": "portable"}, "precision=.int8.` would fit"),
        # QDQ takes 12 GB once loaded, and there is no portable int4.
        (99, 10, {"target": "portable"}, "No precision would fit.*validate=.none"),
    ],
)
def test_z_image(weightless, free_disk, monkeypatch, disk, memory, options, message):
    free_disk(disk * 10**9)
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", str(memory))
    with pytest.raises(ExportError, match=message):
        export_model(weightless("z-image"), "out", provider="cpu", **options)
    assert not list(Path().iterdir())


def test_downloads_count_and_have_not_begun(z_image, hub, free_disk):
    hub.repositories["Tongyi-MAI/Z-Image-Turbo"] = z_image
    weights = sum(path.stat().st_size for path in z_image.rglob("*.safetensors"))
    free_disk(weights)
    with pytest.raises(ExportError, match=f"{weights / 1e6:.1f} MB of it for downloads.*HF_HOME"):
        export_model("z-image-turbo", provider="cpu")
    assert not [name for _, name, _ in hub.downloads if name.endswith("safetensors")]


def test_generating_names_the_precision_that_would_fit(z_image, exported, monkeypatch):
    folder = exported(z_image, precision="fp32")
    largest = Manifest.read(folder).parts["transformer"].weight_bytes["fp32"]
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", str(0.9 * largest / 1e9))
    with pytest.raises(OutOfMemoryError, match=r"transformer needs about 3\.\d MB.*int8"):
        Pipeline(folder, provider="cpu")
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", "1")
    assert Pipeline(folder, provider="cpu").low_memory
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", "8 GB")
    with pytest.raises(InputError, match="such as 16"):
        Pipeline(folder, provider="cpu")


def test_generating_counts_the_growth_of_qdq_weights(z_image, exported, monkeypatch):
    folder = exported(z_image, precision="int8", target="portable", validate="none")
    largest = max(part.weight_bytes.get("int8", 0) for part in Manifest.read(folder).parts.values())
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", str(1.5 * largest / 1e9))
    with pytest.raises(OutOfMemoryError, match="needs about"):
        Pipeline(folder, provider="cpu")
