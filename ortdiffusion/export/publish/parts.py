"""Writing one part of an export, and the manifest that lists the files."""

import dataclasses
import json
import logging
import typing
from pathlib import Path
from typing import Any

import onnx

from ortdiffusion.export.guidance import INNER, fix_batch, with_guidance
from ortdiffusion.export.networks.text_encoder import TextEncoder, tokenizer_name
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.passes import cut_into_stages, slim, with_plain_upsamplers
from ortdiffusion.export.plan import Plan, check_fits_inline
from ortdiffusion.export.precision.fp16 import SAFE_PEAK_AT_ANY_SIZE, narrow_io, rescale, to_fp16
from ortdiffusion.manifest import (
    DATA_FILE,
    EMBEDDINGS_FILE,
    GRAPH_FILE,
    GUIDED_GRAPH_FILE,
    LAYERS_FILE,
    LORA_VARIANT,
    STAGE_FILE,
    TOKENIZER_FILE,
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


def write_part(plan: Plan, part: str, folder: Path, peaks: dict[str, float]) -> Part:
    """Write a part's graphs, weights and tokenizer. `peaks` are fp16's measurements."""
    options, network, cfg = plan.options, plan.contents.networks[part], plan.cfg_of(part)
    graph, kept = _final_graph(plan, part, peaks)
    if kept:
        log.info("%s: %d nodes come near fp16's limit and stay in fp32", part, kept)
    check_fits_inline(plan, part, graph.weight_bytes)
    models = _all_models(plan, part, graph, peaks)
    (folder / part).mkdir(parents=True)
    data_path = folder / part / DATA_FILE if options.external_data else None
    initializers = store_weights(graph.weights, data_path)
    for file, model in models.items():
        write_graph(model, initializers, folder / part / file)

    if plan.takes_adapters(part):
        (folder / part / LAYERS_FILE).write_text(json.dumps(network.layer_shapes()), "utf-8")
    if network.embeddings:
        write_bundle(folder / part / EMBEDDINGS_FILE, part, network.embeddings)

    tokenization = None
    if isinstance(network, TextEncoder):
        static_length = plan.static.sequence_length if plan.static else None
        tokenization = write_tokenizer(network, folder / tokenizer_name(part), static_length)
    label = network.component.source.label
    if network.role == "step" and options.checkpoint:
        label += f" + {Path(options.checkpoint).name}"
    if network.lora or network.embeddings:
        label += "".join(f" + {Path(path).name}:{scale:g}" for path, scale in options.loras)
    return Part(
        source=label,
        precision=plan.precision_of(part),
        target=options.target,
        opset=plan.opset_of(part),
        interface=network.interface(),
        weight_bytes=plan.weight_bytes(part) | {plan.precision_of(part): graph.weight_bytes},
        role=network.role,
        providers=plan.provider_limits(part),
        is_convolutional=network.is_convolutional,
        has_attention_bias=network.has_attention_bias,
        cfg=typing.cast(Any, cfg),
        tokenization=tokenization,
        scaled_latents=isinstance(network, Vae) and network.is_tiny,
        nodes_kept_in_fp32=kept,
        takes_prompt_length="prompt_length" in graph.inputs,
        has_stages=plan.has_stages(part),
        written_for_cuda=plan.is_for_cuda or "cuda" in plan.variants(part),
        int8_share=plan.schemes[part].share if part in plan.schemes else None,
        activation_bits=plan.activation_bits(part),
    )


def _final_graph(plan: Plan, part: str, peaks: dict[str, float]) -> tuple[Graph, int]:
    """Return the final graph, and how many nodes stayed in fp32."""
    graph, native_io = plan.graph(part), plan.options.io_dtype == "native"
    kept, network = 0, plan.contents.networks[part]
    if plan.method(part).measuring == "peaks":
        if not network.takes_adapters:  # whose branches add to values at their own scale
            peaks = rescale(graph, peaks, SAFE_PEAK_AT_ANY_SIZE)
        graph.precise |= {n.name for n in graph.nodes if n.name.startswith(network.kept_from_fp16)}
        kept = to_fp16(graph, peaks, network.fp16_limit, native_io and not network.is_large)
    if plan.precision_of(part) == "fp16" and native_io and network.is_large:
        narrow_io(graph)
    return graph, kept


def _all_models(
    plan: Plan, part: str, graph: Graph, peaks: dict[str, float]
) -> dict[str, onnx.ModelProto]:
    """Return the part's models by file name. They all read the same weights."""
    models = _whole_and_stages(plan, part, graph)
    for name, variant in plan.variants(part).items():
        other, _ = _final_graph(variant, part, peaks)
        if variant.is_for_cuda:
            with_plain_upsamplers(other)
        if other.nodes != graph.nodes:
            others = _whole_and_stages(variant, part, other).items()
            models |= {variant_of(file, name): m for file, m in others if m != models[file]}
    if plan.options.slim:
        is_static = plan.options.static and plan.cfg_of(part) == "host"
        slimmed = _whole(plan, part, slim(graph.to_model(), graph.weights, is_static), graph)
        if plan.takes_adapters(part) and plan.options.external_data:
            models |= {variant_of(file, LORA_VARIANT): models[file] for file in slimmed}
        models |= slimmed
    return models


def _whole_and_stages(plan: Plan, part: str, graph: Graph) -> dict[str, onnx.ModelProto]:
    models = _whole(plan, part, graph.to_model(), graph)
    if plan.has_stages(part):
        for name, stage in cut_into_stages(graph).items():
            models[STAGE_FILE.format(name)] = stage.to_model()
    for model in models.values() if plan.takes_adapters(part) else ():
        _list_sites(model, graph)
    return models


def _whole(
    plan: Plan, part: str, body: onnx.ModelProto, graph: Graph
) -> dict[str, onnx.ModelProto]:
    models, cfg = {GRAPH_FILE: body}, plan.cfg_of(part)
    if cfg != "host":
        if plan.static:
            fix_batch(body, plan.static.batch)
        file = GRAPH_FILE if cfg == "if" else GUIDED_GRAPH_FILE
        models[file] = with_guidance(body, graph.weights, optional=cfg == "if")
    return models


def _list_sites(model: onnx.ModelProto, graph: Graph) -> None:
    """List where a LoRA can add its branches, in `graph` or a stage that isn't slimmed yet."""
    made = {name for node in model.graph.node for name in node.output}
    sites = []
    for site in graph.sites:
        if site.y in made:
            x = INNER.format(site.x) if INNER.format(site.x) in made else site.x
            types = {"x_type": graph.dtypes[site.x], "y_type": graph.dtypes[site.y]}
            stated = vars(site) | types | {"x": x}
            sites.append({key: value for key, value in stated.items() if value})
    model.metadata_props.add(key=SITES_KEY, value=json.dumps(sites, separators=(",", ":")))


def write_tokenizer(network: TextEncoder, folder: Path, static_length: int | None) -> Tokenization:
    folder.mkdir()
    (folder / TOKENIZER_FILE).write_bytes(network.tokenizer.backend_tokenizer.to_str().encode())
    return network.tokenization(folder.name, static_length)


def folders_of(name: str, part: Part) -> list[str]:
    return [name, part.tokenization.folder] if part.tokenization else [name]


def record_files(manifest: Manifest, folder: Path, parts: dict[str, Part]) -> Manifest:
    """Return the manifest with these newly written parts, in place of any of the same names."""
    renewed = tuple(f"{top}/" for name, part in parts.items() for top in folders_of(name, part))
    files = {
        name: record for name, record in manifest.files.items() if not name.startswith(renewed)
    }
    for top in renewed:
        files |= {top + path.name: FileRecord.of(path) for path in sorted((folder / top).iterdir())}
    parts = manifest.parts | parts
    providers = providers_for(parts.values())
    return dataclasses.replace(manifest, parts=parts, files=files, providers=providers)
