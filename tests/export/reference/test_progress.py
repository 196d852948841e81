"""What a long export says about its progress."""

import itertools
import re
import types

from ortdiffusion.export import export_model, reference


def test_time_left_is_estimated_and_lines_thin_out(monkeypatch, caplog):
    clock = itertools.count()
    monkeypatch.setattr(reference, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    caplog.set_level("INFO", "ortdiffusion")
    work = reference.ProgressLog("Working", 3600)
    for second in range(1, 3601):
        work.reach(second)
    assert caplog.messages[0] == "  Working: 0%, about 60 min left"
    assert re.fullmatch(r"  Working: 9\d%, about (\d+ s|[23] min) left", caplog.messages[-1])
    assert 30 < len(caplog.messages) < 100


def test_calibration_and_validation_report_up_to_their_ends(small, monkeypatch, caplog):
    monkeypatch.setattr(reference, "QUIET_SECONDS", 0)
    monkeypatch.setattr(reference, "_QUIET_SHARE", 0)
    caplog.set_level("INFO", "ortdiffusion")
    export_model(small("sd15"), "out", precision="int8", provider="cpu", slim=False)
    shares = {}
    for label, share in re.findall(
        r"  ([\w ]+): (\d+)%, about .+ left", "\n".join(caplog.messages)
    ):
        shares.setdefault(label, []).append(int(share))
    for part in ("unet", "vae_decoder"):
        seen = shares[f"Calibrating the {part}"]
        assert seen == sorted(seen) and seen[0] < 5 and seen[-1] > 95 and len(set(seen)) > 50
    assert max(shares["Steps of the unet"]) > 95 and max(shares["On ONNX Runtime"]) > 80
