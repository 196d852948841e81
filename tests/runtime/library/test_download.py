"""Exports on the hub: revisions, progress, cancelling, and the copies that are kept."""

import dataclasses
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest

from ortdiffusion import Pipeline, Settings, model_info
from ortdiffusion.batch import run_batch
from ortdiffusion.errors import CancelledError, DownloadError, InputError, ModelError
from ortdiffusion.hub import Snapshot
from ortdiffusion.manifest import MANIFEST_FILE, FileRecord, Manifest
from ortdiffusion.runtime.library import DEMO_FOLDER, locate
from tests.support.hub import COMMIT
from tests.support.paths import edit_json
from tests.support.processes import QUICK

ID, LATER = "someone/demo", "beefcafe" * 5
WEIGHTS = "unet/model.onnx.data"


@pytest.fixture
def hub(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 1 << 20)
    hub.repositories[ID] = DEMO_FOLDER
    return hub


@pytest.fixture
def retrained(demo_copy):
    """The demo with other weights in two files, whose sizes are the same."""
    manifest = Manifest.read(demo_copy)
    for name in ("text_encoder/model.onnx.data", WEIGHTS):
        with (demo_copy / name).open("r+b") as file:
            file.write(bytes(64))
        manifest.files[name] = FileRecord.of(demo_copy / name)
    manifest.write(demo_copy)
    return demo_copy


def assert_is_copy(folder, original):
    assert Manifest.read(folder) == Manifest.read(original)
    Manifest.read(folder).check_files(folder, hashes=True)


def fetched(hub):
    names = [name for _, name, _ in hub.downloads]
    hub.downloads.clear()
    return names


def test_files_that_no_image_needs_may_be_missing(hub, demo, demo_copy):
    locate(ID)
    shutil.rmtree(demo_copy / "vae_encoder")
    (demo_copy / "validation.png").unlink()
    hub.revisions["main"] = LATER, demo_copy
    expected = demo.generate("a dog", seed=1, steps=2)
    with Pipeline(ID, provider="cpu") as pipe:
        assert pipe.generate(expected.request).image == expected.image
        assert not (pipe.info.folder / "vae_encoder").exists()


def test_a_faulty_repository_is_refused_before_its_weights(hub, demo_copy):
    hub.repositories[ID] = demo_copy
    (demo_copy / "vae_decoder/model.onnx").write_text("another")
    with pytest.raises(ModelError, match=r"has another export's vae_decoder/model\.onnx"):
        locate(ID)
    (demo_copy / "vae_decoder/model.onnx").unlink()
    with pytest.raises(ModelError, match=r"lacks vae_decoder/model\.onnx"):
        locate(ID)
    edit_json(demo_copy / MANIFEST_FILE, format_version=99)
    with pytest.raises(ModelError, match=f"^{ID} has export format 99"):
        locate(ID)
    assert set(fetched(hub)) == {MANIFEST_FILE}


def test_each_revision_has_its_own_copy(hub, retrained, cli):
    hub.revisions["refs/pr/3"] = LATER, retrained
    for hub.down in (False, True):
        main, other = locate(ID), Pipeline(ID, revision="refs/pr/3", provider="cpu").info.folder
        assert_is_copy(main, DEMO_FOLDER)
        assert_is_copy(other, retrained)
        assert locate(ID, revision="main") == main
        for name in (f"{ID}/tree/refs/pr/3", f"{hub.url}/{ID}/tree/refs%2Fpr%2F3"):
            assert locate(name) == other
    hub.down = False
    assert cli("generate", "a dog", *QUICK, "-m", f"{ID}/tree/{LATER}")[0] == 0
    assert_is_copy(locate(ID, revision=LATER), retrained)


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        (ID, "v9", "no such revision"),
        (f"{ID}/tree/v1", "v2", "names the revision v1"),
        ("demo", "v1", "is local"),
        (DEMO_FOLDER, "v1", "is local"),
        (ID, 3, "branch, tag or commit"),
    ],
)
def test_revisions_that_cannot_be_had(hub, model, revision, message):
    for function in (Pipeline, model_info):
        with pytest.raises(InputError, match=message):
            function(model, revision=revision)


def test_an_export_in_a_folder_of_a_repository(hub, demo_copy):
    hub.repositories[ID] = demo_copy.parent
    with pytest.raises(ModelError, match=f"such as {ID}/tree/main/copy"):
        locate(ID)
    assert_is_copy(locate(f"{ID}/tree/main/copy"), DEMO_FOLDER)


def test_progress_rises_to_the_total_and_a_second_opening_fetches_nothing(hub, capfd):
    calls = []
    for _ in range(2):
        fetched(hub)
        Pipeline(ID, provider="cpu", on_download=lambda *call: calls.append(call))
    total = sum(path.stat().st_size for path in DEMO_FOLDER.rglob("*") if path.is_file())
    assert calls == sorted(calls) and calls[0] == (0, total) and calls[-1] == (total, total)
    assert not fetched(hub) and capfd.readouterr() == ("", "")


def test_a_cancel_stops_inside_a_file_and_the_next_try_goes_on_from_there(hub):
    cancel, calls = threading.Event(), []

    def stop_in_the_weights(done, total):
        calls.append(done)
        if done > 3_000_000:
            cancel.set()

    with pytest.raises(CancelledError, match="download was cancelled"):
        Pipeline(ID, on_download=stop_in_the_weights, cancel=cancel)
    assert fetched(hub)[-1] == WEIGHTS
    hub.down = True
    with pytest.raises(DownloadError):
        locate(ID)
    hub.down, later = False, []
    assert_is_copy(locate(ID, on_download=lambda done, _: later.append(done)), DEMO_FOLDER)
    assert later[0] == calls[-1] and hub.downloads[1] == (ID, WEIGHTS, 2 << 20)


def test_an_unfinished_update_leaves_the_earlier_copy_whole(hub, retrained, caplog):
    folder = locate(ID)
    (folder / "mine.txt").write_text("kept")
    hub.revisions["main"], hub.lost = (LATER, retrained), {WEIGHTS}
    assert_is_copy(locate(ID), DEMO_FOLDER)
    assert "Using the copy" in caplog.text
    hub.lost = set()
    assert_is_copy(locate(ID), retrained)
    assert fetched(hub).count("vae_decoder/model.onnx.data") == 1
    assert (folder / "mine.txt").exists()


def test_a_copy_from_the_first_release_is_used_offline_and_checked_online(hub, retrained):
    folder = Path(huggingface_hub.constants.HF_HOME, "ortdiffusion", ID)
    huggingface_hub.snapshot_download(ID, revision=COMMIT, local_dir=folder)
    hub.down = True
    assert locate(ID) == model_info(ID).folder == folder
    shutil.copy(retrained / WEIGHTS, folder / WEIGHTS)  # as an interrupted update left it
    hub.down, hub.downloads = False, []
    assert_is_copy(locate(ID), DEMO_FOLDER)
    assert [name for name in fetched(hub) if name.endswith((".onnx", ".data"))] == [WEIGHTS]


def test_a_copy_that_cannot_be_updated_is_still_used(hub, retrained):
    folder = locate(ID)
    hub.revisions["main"] = LATER, retrained
    shutil.rmtree(folder / ".download")
    (folder / ".download").touch()  # nothing can be written there, as on a read-only disk
    assert_is_copy(locate(ID), DEMO_FOLDER)


def test_a_damaged_transfer_is_not_kept(hub, retrained, monkeypatch):
    listing = Snapshot.of

    def list_then_swap(*arguments):
        snapshot = listing(*arguments)
        hub.repositories[ID] = retrained
        return snapshot

    with monkeypatch.context() as patch, pytest.raises(DownloadError, match="arrived damaged"):
        shutil.copy(DEMO_FOLDER / MANIFEST_FILE, retrained)
        patch.setattr(Snapshot, "of", list_then_swap)
        locate(ID)
    hub.repositories[ID] = DEMO_FOLDER
    assert_is_copy(locate(ID), DEMO_FOLDER)


def test_the_callers_own_error_reaches_it_unchanged(hub):
    def fail(done, total):
        if done:
            raise BrokenPipeError("the app's")

    with pytest.raises(BrokenPipeError, match="the app's"):
        Pipeline(ID, on_download=fail)


def test_two_downloads_at_once_fetch_each_file_once(hub):
    with ThreadPoolExecutor() as pool:
        for folder in pool.map(locate, [ID] * 2):
            assert_is_copy(folder, DEMO_FOLDER)
    assert fetched(hub).count(WEIGHTS) == 1


def test_model_info_fetches_only_the_manifest_whatever_is_done_with_it(hub, retrained):
    hub.revisions["v2"] = LATER, retrained
    info = pickle.loads(pickle.dumps(model_info(ID)))
    assert info.fingerprint == model_info("demo").fingerprint and "demo" in repr(info)
    other = model_info(ID, revision="v2")
    assert other.fingerprint == model_info(retrained).fingerprint and len({info, other}) == 2
    assert (
        Settings.of_text("a dog\nSteps: 3, Seed: 1, Size: 66x64").request_for(info)[0].width == 64
    )
    assert not dataclasses.asdict(info)["folder"].exists()
    with pytest.raises(ModelError, match="hasn't been downloaded"):
        Pipeline(info.folder)
    assert fetched(hub) == [MANIFEST_FILE] * 2
    assert info == Pipeline(ID, provider="cpu").info == model_info(ID)
    assert_is_copy(info.folder, DEMO_FOLDER)


def test_a_batch_takes_a_revision(hub, retrained):
    hub.revisions["v2"], calls = (LATER, retrained), []
    Path("prompts.txt").write_text("a dog")
    options = {"provider": "cpu", "defaults": {"steps": 1, "width": 32, "height": 32}}
    download = {"revision": "v2", "on_download": lambda *call: calls.append(call)}
    assert run_batch("prompts.txt", "out", ID, **download, **options).drawn == 1 and calls
    assert run_batch("prompts.txt", "out", retrained, **options).skipped == 1
