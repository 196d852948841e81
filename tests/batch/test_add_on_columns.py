"""The columns of ControlNets, IP-Adapters, hires and inpainting."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ortdiffusion import Pipeline, Request
from ortdiffusion.batch import run_batch
from ortdiffusion.batch.jobs import ImageNamer, ModelState
from ortdiffusion.batch.rows import read_rows
from ortdiffusion.batch.workers import BatchPlan, RayWorker
from ortdiffusion.errors import InputError
from ortdiffusion.messages import option
from tests.support.add_ons import OUTPAINTED, STEERED
from tests.support.paths import SUNSET
from tests.support.processes import images, results

FEW = {"steps": 2, "seed": 1, "width": 32, "height": 32}
TYPED = {
    "Prompt": "a dog",
    "ControlNet": "edges:0,8 | depth",
    "Control image": "a.png|b.png",
    "Control mode": "None",
    "Control prep": "Canny, none",
    "Control start": "|0,5",
    "Control end": "50%; none",
    "IP-Adapter": "style:0.5",
    "IP image": "c.png",
    "Hires": "1,5x",
    "Hires strength": "0,7",
    "Hires steps": 3,
    "Upscaler": "sharp",
}


def write(path, *rows):
    path, names = Path(path), list(dict.fromkeys(name for row in rows for name in row))
    table = [names, *([row.get(name) for name in names] for row in rows)]
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in table:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(table)
    return path


def batch(path, *rows, output="out", **defaults):
    return run_batch(write(path, *rows), output, "base", defaults=FEW | defaults, provider="cpu")


def controlled(controlnet, **more):
    return {"prompt": "a dog", "controlnet": controlnet, "control_image": "a.png", **more}


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        ("control_start", "0,2", (0.2,)),
        ("control_start", "0,2|0,75", (0.2, 0.75)),
        ("control_start", "0,2, 0,75", (0.2, 0.75)),
        ("control_start", "0,0.5", (0, 0.5)),
        ("control_start", "[0.1, 0.5]", (0.1, 0.5)),
        ("control_end", "-\n0.5", (1, 0.5)),
        ("control_end", [None, "0,5", 1], (1, 0.5, 1)),
        ("control_mode", "['OpenPose', 'Line Art']", ("pose", "canny")),
        ("control_mode", "none|depth", ("none", "depth")),
        ("control_prep", "n/a", None),
        ("controlnet", '"my nets\\a:0,5"\nb', (("my nets/a", 0.5), ("b", None))),
        ("controlnet", [["a", 0.5], "b:2"], (("a", 0.5), ("b", 2))),
        ("ip_adapter", ["a", 0.5], (("a", 0.5),)),
        ("upscaler", " Latent", "latent"),
        ("hires", "x2", 2),
        *(("outpaint", each, (0, 0, 64, 0)) for each in ("0,0,64,0", "(0, 0, 64, 0)", "0|0|64|0")),
        ("outpaint", [0, 0, 64, 0], (0, 0, 64, 0)),
    ],
)
def test_cells_as_people_type_them(name, cell, expected):
    for suffix in (".csv", ".jsonl") if isinstance(cell, str) else (".jsonl",):
        (row,) = read_rows(write(f"a{suffix}", {"prompt": "a dog", name: cell}))
        assert getattr(Request(**row.options), name) == expected


def test_every_format_and_a_ray_worker_draw_what_the_pipeline_does(add_ons, monkeypatch):
    outpainted = {"prompt": "a cat", **OUTPAINTED}
    typed = outpainted | {"outpaint": "0,0,16,0"}
    assert batch("a.csv", TYPED, typed).drawn == 2
    assert batch("a.xlsx", TYPED, typed).skipped == 2
    assert batch("a.jsonl", {"prompt": "a dog", **STEERED}, outpainted).skipped == 2
    with Pipeline("base", provider="cpu") as pipeline:
        for entry, options in zip(results("out"), (STEERED, OUTPAINTED), strict=True):
            expected = pipeline.generate(entry["request"]["prompt"], **options, **FEW).image
            assert Image.open(Path("out", entry["images"][0])).tobytes() == expected.tobytes()
    page = Path("out/index.html").read_text("utf-8")
    assert "edges:0.8, depth" in page
    assert Path.cwd().name not in page + Path("out/results.jsonl").read_text("utf-8")

    def in_one_worker(address, workers, plan, tasks):
        monkeypatch.chdir("out")  # where no name finds a model
        worker = RayWorker(pickle.loads(pickle.dumps(plan)), {})
        (reply,) = worker({"item": list(map(json.dumps, tasks))})["reply"]
        monkeypatch.chdir("..")
        yield from pickle.loads(reply)[0]

    pytest.importorskip("ray")
    monkeypatch.setattr("ortdiffusion.batch.generate_on_ray", in_one_worker)
    run_batch("a.csv", "ray", "base", defaults=FEW, provider="cpu", ray="local")
    assert images("ray") == images("out")


def test_a_name_follows_the_content_of_the_add_ons_and_the_pictures(add_ons):
    rows = [controlled("edges"), {"prompt": "a cat", "ip_adapter": "style", "ip_image": "b.png"}]
    assert batch("a.csv", *rows, {"prompt": "a fox"}).drawn == 3

    def drawn():
        summary = run_batch("a.csv", "out", "base", defaults=FEW, provider="cpu")
        assert not summary.failures
        return summary.drawn

    shutil.rmtree(add_ons / "edges")
    shutil.copytree(add_ons / "depth", add_ons / "edges")
    assert (drawn(), drawn()) == (1, 0)
    weights = add_ons / "edges" / "controlnet" / "model.onnx.data"
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])  # with the manifest as it was
    assert drawn() == 1
    for name in ("a.png", "b.png"):
        shutil.copy("c.png", name)
        assert drawn() == 1


def test_names_folders_and_hub_ids_find_the_same_export(add_ons, hub):
    shutil.copytree(add_ons / "edges", "job/nets/mine")
    shutil.copytree(add_ons / "depth", "job/edges")  # the models' folder comes first
    shutil.copy("a.png", "job")
    hub.repositories["me/edges"] = (add_ons / "edges").absolute()
    names = ("edges", "nets\\mine", "me/edges", "./edges", "depth")
    assert batch("job/a.csv", *map(controlled, names)).drawn == 5
    first, *others = (entry["images"] for entry in results("out"))
    assert others[:2] == [first] * 2 and others[2] == others[3] != first


def test_a_faulty_add_on_fails_only_its_rows(add_ons):
    (add_ons / "depth" / "controlnet" / "model.onnx").unlink()
    names = ("edgs", "base", "sharp", "depth", "edges|edges", "edges")
    summary = batch("a.csv", *map(controlled, names))
    causes = (
        "Did you mean 'edges'",
        "is no ControlNet",
        "but an upscaler",
        "missing",
        "one image",
    )
    for cause, failure in zip(causes, summary.failures.values(), strict=True):
        assert cause in failure
    assert summary.drawn == 1
    with pytest.raises(InputError, match="No model 'edgs'"):
        batch("a.csv", {"prompt": "a dog"}, controlnet="edgs")


def test_flags_are_defaults_for_the_rows_that_they_can_act_on(add_ons, cli):
    rows = [controlled("edges"), controlled("edges", control_prep="none"), {"prompt": "a cat"}]
    write("a.csv", *rows, {"prompt": "a fox", "control_prep": "none", "Control weight": 2})
    flags = ("-m", "base", "--steps", 2, "--size", "32x32", "--provider", "cpu", "-o", "out")
    status, _, said = cli("batch", "a.csv", *flags, "--control-prep", "canny", "--hires-steps", 3)
    preparations = [entry["request"].get("control_prep") for entry in results("out")]
    assert (status, preparations) == (0, [["canny"], ["none"], None, None])
    assert "--hires-steps has no effect, since no row sets hires" in said and "NAME:0.8" in said
    write("a.csv", {"prompt": "a dog", "control_image": "a.png"})
    said = cli("batch", "a.csv", *flags, "--controlnet", "models/edges", "--control-prep", "canny")[
        2
    ]
    assert "0 drawn, 1 already done" in said


def test_rows_with_the_same_graphs_are_drawn_together(add_ons, monkeypatch):
    drawn = []

    def note(plan, tasks):
        drawn.extend(task.options.get("controlnet") for task in tasks)
        yield from ()

    monkeypatch.setattr("ortdiffusion.batch.generate_locally", note)
    batch("a.csv", *map(controlled, ("edges", "depth", "edges:0", "edges:2", "depth:3", None)))
    loaded = [Path(each[0][0]).name if each and each[0][1] != 0 else None for each in drawn]
    assert loaded == ["depth", "depth", "edges", "edges", None, None]


def test_the_web_uis_columns_that_a_switch_turns_off_set_nothing():
    idle = {"enable_hr": False, "hr_scale": 2, "hr_upscaler": "x", "inpaint_full_res_padding": 32}
    (row,) = read_rows(write("a.jsonl", {"prompt": "a dog", **idle}))
    assert (row.options, row.columns) == ({"prompt": "a dog"}, idle)


REFUSAL = InputError(
    f"Drop {option('mask_blur')}, or try {option('hires', 2)} or {option('low_memory', True)}.",
    field="mask_blur",
)


def test_a_rows_error_names_options_as_columns(add_ons, cli, monkeypatch):
    monkeypatch.setattr(Pipeline, "generate_many", lambda *_: [REFUSAL])
    write("a.csv", {"prompt": "a dog"})
    said = cli("batch", "a.csv", "-m", "base", "--provider", "cpu", "-o", "out")[2]
    expected = "Drop 'mask_blur', or try 'hires' set to 2 or --low-memory."
    assert results("out")[0]["error"] == expected and f"Line 2: {expected}" in said


def test_a_ray_workers_errors_and_warnings_keep_their_template_and_field(add_ons, monkeypatch):
    folder, options = Path.cwd(), {"prompt": "a dog", **FEW}
    setup = {"model": "base", "provider": "cpu", "lora_folder": SUNSET.parent}
    plan = BatchPlan(setup, ModelState([], folder), ImageNamer([], SUNSET.parent), folder)

    def reply(**more):
        stem, _ = plan.namer.stem_and_files(Request(**options | more), options | more)
        item = json.dumps([stem, options | more])
        return pickle.loads(RayWorker(plan, {})({"item": [item]})["reply"][0])

    _, (warning,) = reply(prompt="a dog <lora:sunset:0:odd=1>")
    assert warning.field == "prompt" and "has no effect in the tag" in warning.message
    monkeypatch.setattr(Pipeline, "generate_many", lambda *_: [REFUSAL])
    ((_, error, _),), _ = reply()
    assert (error.template, error.field) == (REFUSAL.template, "mask_blur")
    setup["provider"] = "cdua"
    assert isinstance(reply(seed=2)[0], InputError)
