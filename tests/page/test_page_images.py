"""Pictures in the page: those that the user brings, and the results."""

import shlex
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tests.page.visitor import expect, pixels, same
from tests.support import image_files as files
from tests.support.clients import from_data_url
from tests.support.paths import EDGES
from tests.support.pictures import mask_of, photo
from tests.support.processes import QUICK

_AS_DATA_URL = """async (image) => {
    await image.decode();
    const canvas = document.createElement("canvas");
    [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL();
}"""


def stroke(user, start, end):
    """Drag over the mask, between two points given as shares of its sides."""
    box, mouse = user.page.get_by_role("application", name="Mask").bounding_box(), user.page.mouse
    for (x, y), act in ((start, mouse.down), (end, mouse.up)):
        mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        act()


def test_inpainting_changes_only_what_is_painted_and_can_be_repeated(user, cli):
    user.generate()
    start = user.download("start.png")
    user.press("Inpaint…")
    expect(user.button("Done")).to_be_visible()
    stroke(user, (0.1, 0.25), (0.9, 0.25))
    stroke(user, (0.1, 0.8), (0.9, 0.8))
    user.page.locator("#mask-undo").click()
    user.press("Erase")
    stroke(user, (0.85, 0.05), (0.85, 0.5))
    user.press("Done")
    expect(user.button("Remove: Mask")).to_be_visible()
    user.fill({"Prompt": "Draw a frog on pink"}).generate()
    user.reload()  # both the form and the result keep their pictures
    expect(user.button("Replace: Mask")).to_be_visible()

    drawn, mask = user.download("drawn.png"), user.download(button="Download mask.png")
    is_painted = pixels(mask).any(axis=2)
    assert is_painted[16, 8:48].all() and not is_painted[16, 54] and not is_painted[24:].any()
    is_changed = (pixels(drawn) != pixels(start)).any(axis=2)
    assert is_changed[is_painted].mean() > 0.5 and not is_changed[~is_painted].any()
    assert same(user.download(button="Download image.png"), start)
    assert cli(*shlex.split(user.copied("command"))[1:])[0] == 0
    assert same(drawn, Path("result.png").rename("command.png"))
    exec(user.copied("Python"), {})
    assert same(drawn, "result.png")

    user.drop(drawn)
    expect(user.page.locator("#tray")).to_be_visible()
    user.press("Generate")
    user.expect_beside(user.button("Choose: Start image"), "need the image “image.png”")
    user.drop("image.png", "mask.png")
    expect(user.button("Replace: Mask")).to_be_visible()
    user.generate()
    assert same(drawn, user.download())


def test_a_dropped_picture_restores_every_setting_and_undo_takes_that_back(user, cli):
    seed = 2**64 - 3
    flags = f"--seed {seed} --sampler euler-a --schedule karras --rng cuda --no-weighting "
    flags += "--negative blue --guidance-rescale 0.3 --hires 1.5 --upscaler latent --hires-steps 3"
    assert cli("generate", "Draw a (fox)", *QUICK, *flags.split(), "-o", "fox.png")[0] == 0
    user.unfold("Sampling")
    user.fill({"Prompt": "My own words", "Guidance end": 0.1, "Count": 3}).unfold("Sampling")
    user.drop("fox.png")
    expect(user.field("Seed")).to_have_value(str(seed))
    for label in ("Sampler", "Hires steps"):
        expect(user.field(label)).to_be_visible()
    user.generate()
    assert same(user.download(), "fox.png")
    user.press("Undo")
    expect(user.field("Prompt")).to_have_value("My own words")
    user.press("Reuse settings")
    user.generate()
    assert same(user.download(), "fox.png")


def test_a_pasted_picture_steers_two_controlnets(user, cli):
    user.drop(EDGES, on="#prompt", event="paste")
    user.press("Use as a control image")
    user.fill({"Scale": 0.7, "Seed": 1}).press("Add a ControlNet")
    second = user.page.get_by_role("group", name="ControlNet 2")
    second.get_by_label("Ends at").fill("0.5")
    user.press("Generate")
    user.expect_beside(user.button("Choose: Control image"), "needs an image")
    user.drop(EDGES, on="#control_image-1")
    expect(second).to_contain_text(EDGES.name)
    user.generate()
    flags = ["--seed", 1, "-o", "cli.png"]
    for name, end in (("demo-canny:0.7", 1), ("demo-canny", 0.5)):
        flags += ["--controlnet", name, "--control-image", EDGES, "--control-end", end]
    assert cli("generate", "Draw a dog", *QUICK, *flags)[0] == 0
    assert same(user.download(), "cli.png")
    user.press("Reuse settings")
    user.generate()
    assert same(user.download(), "cli.png")


def test_files_are_turned_upright_converted_shrunk_or_refused(user):
    picture, exif = photo(96, 64), Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    user.unfold("Start image")
    for name in ("side.jpg", "side.png", "side.webp", "plain.bmp"):
        picture.save(name, exif=exif)
        user.drop(name, on="#image")
        expect(user.fold("Start image")).to_contain_text(name)
        note = user.page.locator("#start-slots .hint").first.inner_text()
        assert name != "side.jpg" or note.endswith("64 × 96")  # noqa: RUF001
        user.fill({"Width": "", "Height": ""}).generate()
        shown = [int(side) for side in note.split()[1::2]]
        expect(user.page.locator("#facts")).to_contain_text("{} × {}".format(*shown))  # noqa: RUF001

    Path("notes.png").write_text("no picture")
    Path("cut.png").write_bytes(Path("side.png").read_bytes()[:2000])
    for name, fault in (("notes.png", "isn't an image"), ("cut.png", "is damaged")):
        user.drop(name)
        expect(user.notices).to_contain_text(fault)
    for width, height in ((5200, 5000), (2000, 1000)):  # too large to send, and to draw from
        Image.new("1", (width, height)).save("huge.png")
        user.choose("Open an image…", "huge.png")
        expect(user.notices).to_contain_text(f"was shrunk from {width}")
    expect(user.button("Start from it")).to_be_visible()


def test_a_webp_is_turned_as_the_server_would_turn_it(user):
    user.unfold("Start image")
    for orientation in (1, 2, 5, 6, 7, 8):
        (exif := files.turned_by(orientation)).endian = "<>"[orientation % 2]
        photo(24, 16).save(name := f"{orientation}.webp", lossless=True, exif=exif)
        user.drop(name, on="#image")
        expect(user.fold("Start image")).to_contain_text(name)
        shown = from_data_url(user.page.locator("#start-slots img").first.evaluate(_AS_DATA_URL))
        assert np.array_equal(shown.convert("RGB"), ImageOps.exif_transpose(Image.open(name)))


def test_redrawing_converts_a_photos_colours_and_leaves_a_maps_values(user):
    Image.new("RGB", (2100, 2100), files.P3_GREEN).save("large.png", icc_profile=files.P3)
    for use in ("Start from it", "Use as a control image"):
        user.drop("large.png")
        user.press(use)
    expect(user.button("Replace: Control image")).to_be_visible()
    slots = user.page.locator(".slot img")
    colours = [from_data_url(each.evaluate(_AS_DATA_URL)).getpixel((9, 9)) for each in slots.all()]
    assert np.abs(np.array(colours)[:, :3] - [files.SRGB_GREEN, files.P3_GREEN]).max() <= 1


def test_the_editor_shows_what_an_uploaded_mask_marks(user):
    photo(64, 64).save("start.png")
    user.unfold("Start image")
    user.drop("start.png", on="#image")
    spot = mask_of((64, 64), (20, 20, 40, 40))
    red = Image.new("RGB", (64, 64), "red")
    for name, fill, alpha in (
        ("red.png", red, spot),
        ("hole.png", photo(64, 64), ImageOps.invert(spot)),
    ):
        Image.merge("RGBA", (*fill.split(), alpha)).save(name)
        expect(user.button("Paint the mask")).to_be_visible()
        user.drop(name, on="#mask")
        expect(user.fold("Start image")).to_contain_text(name)
        user.press("Paint the mask")
        expect(user.button("Done")).to_be_visible()
        paint = from_data_url(user.page.locator("#mask-canvas").evaluate("c => c.toDataURL()"))
        assert np.array_equal(paint.getchannel("A"), spot)
        user.press("Done")
        expect(user.button("Done")).to_be_hidden()  # until then the page takes no file


def test_an_upscale_keeps_the_frames_or_says_why_it_cant(user):
    Path("a.webp").write_bytes(files.animation("webp", loop=0, exif=files.turned_by(1)))
    user.drop("a.webp")
    user.press("Upscale it")
    user.press("Upscale")
    user.finish(1)
    assert files.frames_in(user.download().read_bytes()) == (files.ANIMATION, 0)
    Path("a.gif").write_bytes(files.animation("gif"))
    user.drop("a.gif")
    user.press("Upscale it")
    expect(user.notices).to_contain_text("with all of its frames")
    Path("a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
    user.drop("a.heic")
    expect(user.notices).to_contain_text("is a HEIC file")


def test_results_are_varied_upscaled_deleted_and_kept(user):
    user.generate()
    first = user.download("first.png")
    user.press("Vary")
    user.finish(2)
    varied = user.download("varied.png")
    assert not same(first, varied) and same(first, user.download(button="Download image.png"))

    user.press("Upscale…")
    expect(user.page.get_by_role("dialog")).to_contain_text("A plain resize adds no detail")
    user.press("Upscale")
    user.finish(3)
    with Image.open(varied) as image:
        resized = image.resize((128, 128), Image.Resampling.LANCZOS)
    assert np.array_equal(pixels(user.download()), resized)
    expect(user.button("Copy as command")).to_be_hidden()

    for left in (2, 1):
        user.press("Delete")
        expect(user.tiles).to_have_count(left)
    expect(user.notices).to_contain_text("2 images are deleted")
    user.press("Undo")
    user.finish(3)
    user.press("Delete")
    expect(user.notices).to_contain_text("deleted")
    user.reload()
    user.finish(2)
    assert user.download().read_bytes() == varied.read_bytes()


def test_it_works_without_storage_or_a_clipboard(visit):
    script = """
        if (location.pathname === "/") {
            indexedDB.open = Storage.prototype.setItem = () => { throw new Error("full"); };
        }
        delete Navigator.prototype.clipboard;
    """
    user = visit(script=script).quickly()
    user.generate()
    expect(user.notices).to_contain_text("will be gone after a reload")
    user.press("Copy as command")
    text = user.page.get_by_role("textbox", name="Copy this text")
    expect(text).to_be_focused()
    selected = text.evaluate("box => box.value.slice(box.selectionStart, box.selectionEnd)")
    assert selected.startswith("ortdiffusion generate") and selected == text.input_value()
