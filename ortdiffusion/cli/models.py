"""`ortdiffusion models`."""

from ortdiffusion.cli.display import print_rows, report
from ortdiffusion.errors import ModelError, size_text


def models() -> None:
    """List the exports here, and the presets."""
    from ortdiffusion.export.sources.presets import PRESETS
    from ortdiffusion.runtime.catalog import DEMO_FOLDER, local_exports, read_manifest

    rows = [("NAME", "FAMILY", "KIND", "PRECISION", "SIZE", "SOURCE")]
    for folder in (*local_exports(), DEMO_FOLDER):
        try:
            manifest = read_manifest(folder)
            manifest.check_files(folder)
        except ModelError as error:
            report("Warning", str(error))
            rows.append((folder.name, "-", "damaged", "-", "-", "-"))
            continue
        size = size_text(sum(record.size for record in manifest.files.values()))
        family = manifest.family or "-"
        rows.append((folder.name, family, manifest.kind, manifest.precision, size, manifest.source))
    print_rows(rows)
    print(f"\nPresets for `ortdiffusion export`: {', '.join(PRESETS)}")
