"""An export from start to finish: plan, write, validate, publish."""

import logging
from dataclasses import replace
from pathlib import Path

from ortdiffusion.export import measure
from ortdiffusion.export.contents import read_contents
from ortdiffusion.export.measure.fp16_peaks import measure_peaks
from ortdiffusion.export.measure.int4 import with_sketches
from ortdiffusion.export.measure.int8 import calibrate
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.plan import make_plan
from ortdiffusion.export.publish import Staging, licences, parts
from ortdiffusion.export.reference.in_torch import quiet_libraries
from ortdiffusion.export.resources import check_resources, first_unmet, parts_read
from ortdiffusion.export.sources.source import Source
from ortdiffusion.export.validate import Int8Writer, check_vae_family, validate
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.engine.providers import Provider
from ortdiffusion.runtime.library import is_export

log = logging.getLogger(__name__)


def build_export(
    source: Source, options: ExportOptions, provider: Provider, staging: Staging
) -> None:
    folder, scratch = staging.folder, staging.scratch
    with quiet_libraries():
        contents = read_contents(source, options)
        is_joined = options.only is not None and is_export(staging.destination)
        existing = Manifest.read(staging.destination) if is_joined else None
        plan = make_plan(source, contents, options, provider, existing)
        if existing:
            parts.check_part_fits(plan, existing, staging.destination.name)
        providers = parts.providers_with(plan, existing)
        plan = replace(plan, provider=options.provider_among(providers, provider))
        measure.check_saved_paths(plan, staging.destination)
        plan = measure.with_base(plan, scratch, lambda plan: not first_unmet(plan, folder))
        licences.announce(plan)
        check_resources(plan, folder)
        check_vae_family(plan, existing)
        for name in parts_read(plan):
            contents.networks[name].check_weights()

        plan = with_sketches(plan)
        runs = measure.record_runs(plan, scratch)
        int8 = Int8Writer(plan, calibrate(plan, runs), staging)
        peaks = measure_peaks(plan, scratch, runs)
        written = {}
        for name, part in plan.parts.items():
            log.info("Writing %s (%s)", name, part.precision)
            if name in int8.selections:
                written[name] = int8.write(name)
            else:
                written[name] = parts.write_part(plan, part, folder, peaks.get(name, {}))
        manifest = parts.keep_others(plan, existing, staging.destination, folder)
        manifest = licences.keep(plan, manifest, folder)
        parts.record_files(manifest, folder, written).write(folder)

        if options.validate != "none":
            real = {runs.part: runs.for_validation()} if runs else {}
            validate(plan, staging, existing, int8, real)
        recorded = measure.record_inputs(plan, staging) if options.save_calibration else None
        staging.publish()
        if recorded and options.save_calibration:
            measure.deliver_inputs(recorded, Path(options.save_calibration))
        if options.save_parameters:
            measure.save_parameters(plan, Path(options.save_parameters))
