"""An export's parts and its manifest: writing new parts, and keeping those of an old export."""

import datetime
import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

import onnx

from ortdiffusion.errors import InputError
from ortdiffusion.export.networks.text_encoder import TextEncoder, tokenizer_name
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.passes import INNER, cut_into_stages, fix_batch, slim, with_guidance
from ortdiffusion.export.plan import (
    PartPlan,
    Plan,
    build_graph,
    check_fits_inline,
    provider_limits,
    providers_of,
    variants_of,
)
from ortdiffusion.export.precision.fp16 import SAFE_PEAK_AT_ANY_SIZE, narrow_io, rescale, to_fp16
from ortdiffusion.export.publish import OTHER_FOLDER, link_files
from ortdiffusion.export.targets import Target
from ortdiffusion.manifest import (
    DATA_FILE,
    EMBEDDINGS_FILE,
    FORMAT_VERSION,
    GRAPH_FILE,
    GUIDED_GRAPH_FILE,
    LAYERS_FILE,
    LICENCES_FOLDER,
    LORA_VARIANT,
    MANIFEST_FILE,
    STAGE_FILE,
    TOKENIZER_FILE,
    VALIDATION_IMAGE,
    FileRecord,
    Manifest,
    Part,
    Tokenization,
    variant_of,
)
from ortdiffusion.onnxgraph import SITES_KEY
from ortdiffusion.onnxgraph.builder import Graph
from ortdiffusion.onnxgraph.files import store_weights, write_graph
from ortdiffusion.runtime.adapters.embeddings import write_bundle
from ortdiffusion.runtime.engine.providers import providers_for

log = logging.getLogger(__name__)


def write_part(plan: Plan, part: PartPlan, folder: Path, peaks: dict[str, float]) -> Part:
    """Write a part's graphs, weights and tokenizer. `peaks` are fp16's measurements."""
    options, network, own_folder = plan.options, part.network, folder / part.name
    graph, kept = _final_graph(plan, part, plan.target, peaks)
    if kept:
        log.info("%s: %d nodes come near fp16's limit and stay in fp32", part.name, kept)
    check_fits_inline(plan, part.name, graph.weight_bytes)
    models = _all_models(plan, part, graph, peaks)
    own_folder.mkdir(parents=True)
    data_path = own_folder / DATA_FILE if options.external_data else None
    initializers = store_weights(graph.weights, data_path)
    for file, model in models.items():
        write_graph(model, initializers, own_folder / file)

    if part.takes_adapters:
        (own_folder / LAYERS_FILE).write_text(json.dumps(network.weights.layer_shapes()), "utf-8")
    if network.weights.embeddings:
        write_bundle(own_folder / EMBEDDINGS_FILE, part.name, network.weights.embeddings)

    tokenization = None
    if isinstance(network, TextEncoder):
        static_length = plan.static.sequence_length if plan.static else None
        tokenization = write_tokenizer(network, folder / tokenizer_name(part.name), static_length)
    label = network.component.source.label
    if network.role == "step" and options.checkpoint:
        label += f" + {Path(options.checkpoint).name}"
    if network.weights.lora or network.weights.embeddings:
        label += "".join(f" + {Path(path).name}:{scale:g}" for path, scale in options.loras)
    return Part(
        source=label,
        precision=part.precision,
        target=plan.target.name,
        opset=graph.opset,
        interface=network.interface(),
        weight_bytes=part.weight_bytes | {part.precision: graph.weight_bytes},
        role=network.role,
        providers=provider_limits(plan, part),
        is_convolutional=network.is_convolutional,
        has_attention_bias=network.has_attention_bias,
        cfg=part.cfg,
        tokenization=tokenization,
        scaled_latents=isinstance(network, Vae) and network.is_tiny,
        nodes_kept_in_fp32=kept,
        takes_prompt_length="prompt_length" in graph.inputs,
        has_stages=part.has_stages,
        written_for_cuda=any(row.for_cuda for row in (plan.target, *variants_of(plan, part))),
        int8_share=part.scheme.share if part.scheme else None,
        activation_bits=part.scheme.activation_bits if part.scheme else None,
        is_packed=part.method.is_packed,
    )


def write_scratch_parts(plan: Plan, folder: Path) -> dict[str, Part]:
    """Write every part of a `scratch_plan`, which needs no measuring."""
    return {name: write_part(plan, part, folder, peaks={}) for name, part in plan.parts.items()}


def write_tokenizer(network: TextEncoder, folder: Path, static_length: int | None) -> Tokenization:
    folder.mkdir()
    (folder / TOKENIZER_FILE).write_bytes(network.tokenizer.backend_tokenizer.to_str().encode())
    return network.tokenization(folder.name, static_length)


def new_manifest(plan: Plan, parts: dict[str, Part]) -> Manifest:
    """Return the plan's manifest with these parts. It lists no files yet."""
    contents, recipe = plan.contents, plan.contents.recipe
    if recipe and plan.static:
        defaults = replace(recipe.defaults, width=plan.static.width, height=plan.static.height)
        recipe = replace(recipe, defaults=defaults)
    return Manifest(
        format_version=FORMAT_VERSION,
        family=contents.family_name,
        source=plan.source.label,
        revision=plan.source.revision,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        precision=plan.precision,
        target=plan.target.name,
        providers=providers_of(plan),
        parts=parts,
        static=plan.static,
        description=contents.notes.get("description", ""),
        subjects=contents.notes.get("subjects", []),
        recipe=recipe,
        add_on=contents.add_on.manifest_entry if contents.add_on else None,
    )


def record_files(manifest: Manifest, folder: Path, parts: dict[str, Part]) -> Manifest:
    """Return the manifest with these newly written parts, in place of any of the same names."""
    renewed = _folders_of(parts)
    files = {
        name: record for name, record in manifest.files.items() if not name.startswith(renewed)
    }
    for top in renewed:
        files |= {top + path.name: FileRecord.of(path) for path in sorted((folder / top).iterdir())}
    parts = manifest.parts | parts
    return replace(manifest, parts=parts, files=files, providers=providers_for(parts.values()))


def check_part_fits(plan: Plan, existing: Manifest, name: str) -> None:
    """Raise unless the plan's only part fits the export of this name that it is to join."""
    (part,), new = plan.parts, new_manifest(plan, {})
    network = plan.parts[part].network
    interface, is_optional = network.interface(), network.role in ("vae", "filter", "vision")
    if network.role == "filter" and existing.recipe:  # it sees only images, so it suits any model
        new = existing
    if existing.add_on:
        fault = f"that is an add-on, the {existing.title} {name}"
    elif existing.family and new.family and existing.family != new.family:
        fault = f"that is of the {existing.family} family, and this of {new.family}"
    elif existing.recipe and part not in existing.recipe.needs and not is_optional:
        fault = f"that model has no {part}"
    elif part in existing.parts and existing.parts[part].interface != interface:
        fault = f"its widths are {interface}, and the export's {existing.parts[part].interface}"
    elif existing.static != new.static and set(existing.parts) != {part}:
        sizes = existing.static and asdict(existing.static)
        fault = f"the export is static, with {sizes}" if sizes else "the export isn't static"
    elif not providers_with(plan, existing):
        fault = f"it runs on {', '.join(providers_of(plan))}, and the other graphs don't"
    else:
        return
    raise InputError(
        f"This {part} doesn't fit the export that is there: {fault}. {OTHER_FOLDER}", field="only"
    )


def providers_with(plan: Plan, existing: Manifest | None) -> list[str]:
    """Return the providers that run both the new graphs and those that stay."""
    others = providers_for(_staying(plan, existing).values())
    return [name for name in providers_of(plan) if name in others]


def keep_others(plan: Plan, existing: Manifest | None, old: Path, new: Path) -> Manifest:
    """Bring the parts that stay into `new`, and return a manifest of them."""
    fresh, others = new_manifest(plan, {}), _staying(plan, existing)
    if not (existing and others):
        return fresh
    # `licences.keep` drops those that don't apply any more.
    kept = (*_folders_of(others), f"{LICENCES_FOLDER}/")
    files = {name: record for name, record in existing.files.items() if name.startswith(kept)}
    link_files(old, new, skip={*existing.files.keys() - files, MANIFEST_FILE, VALIDATION_IMAGE})
    # The schedule, scale and defaults belong with the denoiser.
    is_denoiser = any(part.network.role == "step" for part in plan.parts.values())
    has_new_recipe = fresh.recipe and (is_denoiser or existing.recipe is None)
    return replace(
        fresh if has_new_recipe else existing,
        parts=others,
        files=files,
        validation=None,
        licences=existing.licences,
        packed_for=existing.packed_for,
    )


def _staying(plan: Plan, existing: Manifest | None) -> dict[str, Part]:
    parts = existing.parts if existing else {}
    return {name: part for name, part in parts.items() if name not in plan.parts}


def _folders_of(parts: dict[str, Part]) -> tuple[str, ...]:
    """Return how the names of these parts' files start, their tokenizers' included."""
    pairs = ((name, part.tokenization and part.tokenization.folder) for name, part in parts.items())
    return tuple(f"{folder}/" for pair in pairs for folder in pair if folder)


def _final_graph(
    plan: Plan, part: PartPlan, row: Target, peaks: dict[str, float]
) -> tuple[Graph, int]:
    """Return the graph after fp16 and the row's passes, and how many nodes stayed in fp32."""
    graph, native_io = build_graph(plan, part, row), plan.options.io_dtype == "native"
    kept, network = 0, part.network
    if part.method.measuring == "peaks":
        if not network.takes_adapters:  # whose branches add to values at their own scale
            peaks = rescale(graph, peaks, SAFE_PEAK_AT_ANY_SIZE)
        graph.precise |= {n.name for n in graph.nodes if n.name.startswith(network.kept_from_fp16)}
        kept = to_fp16(graph, peaks, network.fp16_limit, native_io and not network.is_large)
    if part.precision == "fp16" and native_io and network.is_large:
        narrow_io(graph)
    for apply in row.passes:
        apply(graph)
    return graph, kept


def _all_models(
    plan: Plan, part: PartPlan, graph: Graph, peaks: dict[str, float]
) -> dict[str, onnx.ModelProto]:
    """Return the part's models by file name. They all read the same weights."""
    models = _whole_and_stages(plan, part, graph)
    for row in variants_of(plan, part):
        variant, _ = _final_graph(plan, part, row, peaks)
        if variant.nodes != graph.nodes:
            others = _whole_and_stages(plan, part, variant).items()
            models |= {variant_of(file, row.name): m for file, m in others if m != models[file]}
    if plan.options.slim:
        is_static = plan.options.static and part.cfg == "host"
        slimmed = _whole(plan, part, slim(graph.to_model(), graph.weights, is_static), graph)
        if part.takes_adapters and plan.options.external_data:
            models |= {variant_of(file, LORA_VARIANT): models[file] for file in slimmed}
        models |= slimmed
    return models


def _whole_and_stages(plan: Plan, part: PartPlan, graph: Graph) -> dict[str, onnx.ModelProto]:
    models = _whole(plan, part, graph.to_model(), graph)
    if part.has_stages:
        for name, stage in cut_into_stages(graph).items():
            models[STAGE_FILE.format(name)] = stage.to_model()
    for model in models.values() if part.takes_adapters else ():
        _list_sites(model, graph)
    return models


def _whole(
    plan: Plan, part: PartPlan, body: onnx.ModelProto, graph: Graph
) -> dict[str, onnx.ModelProto]:
    models = {GRAPH_FILE: body}
    if part.cfg != "host":
        if plan.static:
            fix_batch(body, plan.static.batch)
        file = GRAPH_FILE if part.cfg == "if" else GUIDED_GRAPH_FILE
        models[file] = with_guidance(body, graph.weights, optional=part.cfg == "if")
    return models


def _list_sites(model: onnx.ModelProto, graph: Graph) -> None:
    """List where a LoRA can add its branches, in `graph` or a stage that isn't slimmed yet."""
    made = {name for node in model.graph.node for name in node.output}
    sites = []
    for site in graph.sites:
        if site.y in made:
            x = INNER.format(site.x) if INNER.format(site.x) in made else site.x
            types = {"x_type": graph.dtypes[site.x], "y_type": graph.dtypes[site.y]}
            entry = vars(site) | types | {"x": x}
            sites.append({key: value for key, value in entry.items() if value})
    model.metadata_props.add(key=SITES_KEY, value=json.dumps(sites, separators=(",", ":")))
