"""A batch's folder is made to be shared, so it holds no absolute path."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ortdiffusion import add_on_info
from ortdiffusion.batch import run_batch
from ortdiffusion.files import without_folders
from tests.support.paths import SUNSET, snapshot
from tests.support.processes import results


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Can't write to /srv/ann/out: Disk full.", "Can't write to out: Disk full."),
        ("/srv/Ann Lee/a b.png isn't RGB/RGBA.", "a b.png isn't RGB/RGBA."),
        ("No file: '/srv/Lee, Inc. 2/a' -> '/srv/b/c'", "No file: 'a' -> 'c'"),
        (
            r"Can't read C:\Users\Ann Lee\a.png or D:\x\b.png and/or c",
            "Can't read a.png or b.png and/or c",
        ),
        (r"Denied: 'C:\\Users\\Ann O. Lee\\a.png'", "Denied: 'a.png'"),
        (r"(\\nas\team share\a.png) \\?\C:\x\b //nas/x/c", "(a.png) b c"),
        ("path=C:/Users/Ann Lee/a, at file:///srv/x/b:/srv/y/c", "path=a, at b:c"),
        ("/home/O'Neil, Inc. 2/a.onnx is damaged", "a.onnx is damaged"),
        *(
            (text, text)
            for text in (
                "See https://example.com/a/b, org/model, ./a/b, ../c/d and ~/e/f.",
                "Its prompt '/imagine AC/DC, 16/9 / 2' has #N/A, </b> and \\(x\\).",
                "Unknown sampler '/my/own'.",
            )
        ),
    ],
)
def test_a_path_is_cut_down_to_its_name_and_other_text_stays(message, expected):
    assert without_folders(message, ["/my/own", "/imagine AC/DC, 16/9 / 2"]) == expected


def test_no_kind_of_row_stores_a_path():
    job = Path("Hush, Inc. 2").absolute()
    shutil.copytree(add_on_info("demo-canny").folder, job / "edges")
    (job / "edges/hint_encoder/model.onnx").write_bytes(b"")
    (job / "in").mkdir()
    (job / "in/bad.png").write_text("no picture")
    Image.new("RGB", (64, 64)).save(job / "in/ok.png")
    shutil.copy(SUNSET, job / "in")
    cases = [
        ({"image": "in/no such.png"}, "There is no file in/no such.png. Paths"),
        ({"image": "in/bad.png"}, "Can't read in/bad.png: "),
        ({"image": "../Gone. Away/a.png"}, "There is no file ../Gone. Away/a.png."),
        ({"image": f"{job.parent}/Hush. Now/a.png"}, "There is no file a.png."),
        ({"image": r"C:\Users\Hush. Now\a.png"}, "There is no file a.png."),
        ({"image": "file:///Hush/a.png"}, "There is no file a.png."),
        ({"lora": "in/gone.safetensors:0.5"}, "There is no file in/gone.safetensors."),
        ({"controlnet": "in", "control_image": "in/ok.png"}, "in isn't an export"),
        ({"controlnet": "edges", "control_image": "in/ok.png"}, "edges/hint_encoder/model.onnx"),
        ({"width": 72}, "No such file or directory: 'rules.txt'"),
        ({"sampler": "/my/own"}, "'/my/own'"),
        ({"image": str(job / "in/ok.png"), "lora": "in/sunset.safetensors"}, ""),
    ]
    lines = (json.dumps({"prompt": "/imagine/a dog"} | row) for row, _ in cases)
    (job / "a.jsonl").write_text("\n".join(lines))

    def check(image):
        return image.width > 64 and (job / "old. rules/rules.txt").read_text()

    options = {"defaults": {"steps": 2, "width": 64, "height": 64}, "provider": "cpu"}
    summary = run_batch(job / "a.jsonl", job / "out", "demo", safety_filter=check, **options)
    assert summary.drawn == 1 and str(job) in summary.failures[1]
    for row, (_, cause) in zip(results(job / "out"), cases, strict=True):
        assert cause in (row["error"] or "") and row["request"]["prompt"] == "/imagine/a dog"
    for content in snapshot(job / "out").values():
        assert b"Hush" not in content and Path.cwd().name.encode() not in content
