"""An export from start to finish: plan, write, prove, publish."""

import dataclasses
import logging
from functools import partial
from pathlib import Path

from ortdiffusion.export.families.contents import read_contents
from ortdiffusion.export.measure import saved_inputs
from ortdiffusion.export.measure.fp16_peaks import measure_peaks
from ortdiffusion.export.measure.int8_calibration import calibrate
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.output import replacement
from ortdiffusion.export.output.parts import record_files, write_part
from ortdiffusion.export.output.staging import Staging
from ortdiffusion.export.plan import Plan, make_plan
from ortdiffusion.export.reference.quiet import quiet_libraries
from ortdiffusion.export.resources import check_resources, parts_read
from ortdiffusion.export.sources.source import Source
from ortdiffusion.export.validation.alterations import report_alterations
from ortdiffusion.export.validation.int8_check import rewrite_part, write_checked
from ortdiffusion.export.validation.validate import validate
from ortdiffusion.manifest import VALIDATION_IMAGE, FileRecord, Manifest, Validation
from ortdiffusion.runtime.catalog import is_export
from ortdiffusion.runtime.providers.table import Provider

log = logging.getLogger(__name__)


def build_export(
    source: Source, options: ExportOptions, provider: Provider, staging: Staging
) -> None:
    folder, scratch = staging.folder, staging.scratch
    with quiet_libraries():
        contents = read_contents(source, options, options.plain_precision(provider), scratch)
        plan = make_plan(source, contents, options, provider)
        existing = _export_to_update(plan, staging.destination)
        able = replacement.providers_with(plan, existing) if existing else plan.providers
        provider = options.provider_among(able, provider)
        saved_inputs.check_side_files(plan, staging.destination)
        check_resources(plan, folder, provider)
        for part in parts_read(plan):
            contents.networks[part].check_weights()

        selections = calibrate(plan)
        peaks = measure_peaks(plan, scratch)
        parts = {}
        for part in plan.parts:
            log.info("Writing %s (%s)", part, plan.precision_of(part))
            if part in selections:
                parts[part] = write_checked(plan, selections[part], folder, scratch)
            else:
                parts[part] = write_part(plan, part, folder, peaks.get(part, {}))
        manifest = plan.manifest({})
        if existing:
            manifest = replacement.adopt(plan, existing, staging.destination, folder, parts)
        manifest = record_files(manifest, folder, parts)
        manifest.write(folder)

        if options.validate != "none":
            mend = partial(rewrite_part, plan, selections, folder, scratch)
            validation = validate(plan, manifest, folder, scratch, provider.name, mend)
            manifest = _with_validation(plan, validation, existing, folder)
            manifest.write(folder)
        recorded = None
        if options.save_calibration:
            recorded = saved_inputs.record_inputs(plan, manifest, folder, scratch, provider.name)
        staging.publish()
        if recorded and options.save_calibration:
            saved_inputs.deliver_inputs(recorded, Path(options.save_calibration))
        if options.save_parameters:
            saved_inputs.save_parameters(plan, Path(options.save_parameters))


def _export_to_update(plan: Plan, destination: Path) -> Manifest | None:
    if plan.options.only is None or not is_export(destination):
        return None
    existing = Manifest.read(destination)
    replacement.check_fits(plan, existing)
    return existing


def _with_validation(
    plan: Plan, validation: Validation, existing: Manifest | None, folder: Path
) -> Manifest:
    manifest = Manifest.read(folder)  # validation may have had a part written again
    validation = dataclasses.replace(validation, alterations=report_alterations(plan, existing))
    if existing and existing.validation:
        errors = existing.validation.graph_errors | validation.graph_errors
        validation = dataclasses.replace(validation, graph_errors=errors)
    files = dict(manifest.files)
    if validation.image:
        files[VALIDATION_IMAGE] = FileRecord.of(folder / VALIDATION_IMAGE)
    return dataclasses.replace(manifest, validation=validation, files=files)
