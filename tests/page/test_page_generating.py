"""Drawing in the page: the form, a job's progress, and what goes wrong."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import Request, urlopen

from tests.page.visitor import ENDLESS, expect, pixels, same
from tests.support.paths import SUNSET
from tests.support.pictures import photo
from tests.support.processes import QUICK

PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


@contextmanager
def crashing_server(*flags):
    """A server that is killed at the end, and so says no farewell."""
    command = [sys.executable, "-m", "ortdiffusion", "serve", *QUICK[:4], *flags, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child.stdout.readline().strip().removesuffix("v1")
        finally:
            child.kill()


def test_a_newcomer_gets_a_picture_at_once_and_only_once(visit):
    user = visit(is_new=True)
    user.finish(1)
    expect(user.field("Prompt")).to_have_value("Draw a dog")
    user.press("owl")
    expect(user.field("Prompt")).to_have_value("Draw an owl")
    user.fill({"Prompt": "Draw an owl on blue"}).press("fox")
    expect(user.field("Prompt")).to_have_value("Draw a fox on blue")
    expect(user.fold("Get a real model")).to_contain_text("ortdiffusion export sd15")
    user.fill({"Prompt": ""}).reload()
    expect(user.field("Prompt")).to_have_value("")
    user.finish(1)


def test_the_page_the_command_line_and_the_copied_code_draw_the_same(user, cli):
    prompt = """-a "dog" it's $(touch made) `touch made` <img src=x onerror=alert(1)> ../\\"""
    user.fill({"Prompt": prompt, "Negative prompt": "-blue", "Seed": 7, "Guidance": "3,5"})
    user.fill({"Count": 2}).generate(adds=2)
    expect(user.page.locator("#caption")).to_have_text(prompt)
    drawn = user.download()
    assert re.fullmatch(r"a-dog-[a-z0-9-]+-8\.png", drawn.name)
    flags = ("--negative=-blue", "--seed", 8, "--guidance", 3.5, "-o", "cli.png")
    assert cli("generate", *QUICK, *flags, "--", prompt)[0] == 0
    assert same(drawn, "cli.png")

    exec(user.copied("Python"), {})
    assert same(drawn, "result.png")
    program = f'ortdiffusion() {{ {shlex.quote(sys.executable)} -m ortdiffusion "$@"; }}'
    script = f"rm result.png\n{program}\n{user.copied('command')}\ntest $? = 0 -a ! -e made"
    subprocess.run(["sh", "-c", script], check=True)
    assert same(drawn, "result.png")


def test_the_queue_preview_time_left_and_cancelling(user, site):
    progress = user.page.locator("#progress")
    job = {"prompt": "Draw a cat"} | {label.lower(): value for label, value in ENDLESS.items()}
    headers = {"Content-Type": "application/json"}
    with urlopen(Request(f"{site}v1/jobs", json.dumps(job).encode(), headers)):
        user.fill(ENDLESS).press("Generate")
        expect(progress).to_contain_text("1 job is ahead")
    expect(user.page.locator("#preview")).to_be_visible()
    expect(progress).to_contain_text(re.compile(r"Step \d+ of .* left"))
    user.press("Cancel")
    expect(user.notices).to_contain_text("Cancelled")
    expect(user.button("Generate")).to_be_focused()
    user.finish(0)
    user.quickly().fill({"Count": 1}).generate()  # which would wait, if the server still drew


def test_images_arrive_as_they_finish_and_cancel_keeps_them(user):
    user.fill({"Width": 64, "Height": 64, "Steps": 60, "Count": 10, "Seed": 1}).press("Generate")
    expect(user.tiles.first).to_be_visible()
    user.press("Cancel")
    expect(user.notices).to_contain_text(re.compile(r"Cancelled\. .* kept"))
    kept = user.tiles.count()
    user.reload()
    expect(user.tiles).to_have_count(kept)
    assert 0 < kept < 10


def test_cancel_works_behind_a_proxy_that_refuses_delete(user):
    user.page.route("**/v1/jobs/*", lambda route: route.fulfill(status=405))
    user.fill(ENDLESS).press("Generate")
    expect(user.page.locator("#preview")).to_be_visible()
    user.press("Cancel")
    expect(user.notices).to_contain_text("Cancelled")


def test_errors_and_warnings_appear_beside_their_fields(user):
    width = user.field("Width")
    user.fill({"Width": 65}).press("Generate")
    user.expect_beside(width, "multiple of 8")
    expect(width).to_be_focused()
    expect(width).to_have_attribute("aria-invalid", "true")
    width.fill("64")
    expect(user.page.locator("#form .message")).to_have_count(0)

    user.unfold("Sampling")
    user.field("Fast").check()
    user.fill({"Guidance end": "half"}).unfold("Sampling")
    user.press("Generate")
    user.expect_beside(user.field("Guidance end"), "isn't a number")
    expect(user.field("Guidance end")).to_be_focused()  # so its fold was opened
    user.fill({"Guidance end": ""}).generate()
    user.expect_beside(user.field("Fast"), "10 steps")
    expect(user.page.locator("#form .message")).not_to_contain_text("--")
    expect(user.field("Fast")).not_to_have_attribute("aria-invalid", "true")


def test_a_new_row_of_the_table_gets_a_control(visit):
    row = {"label": "Grain", "kind": "float", "help": "How much.", "group": "Hires", "needs": []}
    row |= {"default": None, "limits": [0, 1], "choices": []}
    user = visit()

    def adding(old, new):
        return lambda route: route.fulfill(
            response=(answer := route.fetch()), body=answer.text().replace(old, new, 1)
        )

    user.page.route("**/page/options.js", adding("= {", f'= {{"grain": {json.dumps(row)}, '))
    user.reload()
    user.quickly().unfold("Hires")
    expect(user.field("Grain")).to_be_hidden()  # until the model has it
    user.page.route("**/v1/capabilities", adding('"fields": [', '"fields": ["grain", '))
    user.reload()
    user.unfold("Hires")
    with user.page.expect_request("**/v1/jobs") as request:
        user.fill({"Grain": "0,5"}).press("Generate")
    assert request.value.post_data_json["grain"] == 0.5
    user.expect_beside(user.field("Grain"), "Unknown field.*How much")  # to this server


def test_a_lora_is_a_tag_in_the_prompt(user, cli):
    user.unfold("LoRAs")
    user.press("sunset")
    user.fill({"Scale of sunset": 0.8, "Seed": 1}).generate()
    expect(user.field("Prompt")).to_have_value("Draw a dog <lora:sunset:0.8>")
    cli("generate", "Draw a dog", *QUICK, "--seed", 1, "--lora", f"{SUNSET}:0.8", "-o", "cli.png")
    assert same(user.download(), "cli.png")
    user.press("Remove sunset")
    expect(user.field("Prompt")).to_have_value("Draw a dog")


def test_a_wrong_key_a_right_one_and_a_server_that_goes_away(visit):
    with crashing_server("--api-key", "secret") as address:
        user = visit(address, is_new=True)
        user.field("API key").fill("wröng 🔑")
        user.press("Use the key")
        user.expect_beside(user.field("API key"), "refused that key")
        user.field("API key").fill("secret")
        user.field("API key").press("Enter")
        user.finish(1)  # the newcomer's picture, which was waiting for the key
        user.reload()
        user.quickly().generate()

        user.press("Forget the key")
        user.fill(ENDLESS).press("Generate")
        user.field("API key").fill("secret")
        user.press("Use the key")
        expect(user.page.locator("#preview")).to_be_visible()
    expect(user.notices).to_contain_text("The server went away")
    user.finish(2)
    user.press("Generate")
    expect(user.notices).to_contain_text("Can't reach the server")
    expect(user.field("Steps")).to_have_value("500")


def test_the_form_and_results_are_there_while_the_server_is_down(user):
    user.generate()
    user.page.route("**/v1/**", lambda route: route.abort())
    user.reload()
    expect(user.notices).to_contain_text("Can't reach the server")
    expect(user.field("Prompt")).to_have_value("Draw a dog")
    assert pixels(user.download()).shape == (64, 64, 3)
    user.page.unroute("**/v1/**")
    user.press("Try again")
    expect(user.field("Model")).to_have_value("demo")

    busy = {"status": 429, "headers": {"Retry-After": "3"}, "body": "a proxy's own page"}
    user.page.route("**/v1/jobs", lambda route: route.fulfill(**busy))
    user.press("Generate")
    expect(user.notices).to_contain_text("Try again in 3 seconds")


def test_it_offers_only_what_the_model_can_do(visit, serve, klein):
    with serve("-m", klein) as address:
        user = visit(address).quickly().fill({"Negative prompt": "blue", "Guidance": 3})
        expect(user.fold("References")).to_be_hidden()
        user.field("Model").select_option(klein.name)
        for absent in (user.field("Negative prompt"), user.fold("Control"), user.button("dog")):
            expect(absent).to_be_hidden()
        photo(64, 64).save("a.png")
        user.unfold("References")
        user.choose("Choose: Reference 1", "a.png")
        expect(user.button("Replace: Reference 1")).to_be_visible()
        sent = user.sent()
        assert len(sent["reference"]) == 1 and not {"negative", "guidance"} & sent.keys()

        user.field("Model").select_option("demo")
        sent = user.sent()
        assert (sent["negative"], sent["guidance"], sent.get("reference")) == ("blue", 3, None)


def test_a_keyboard_is_enough(user):
    keyboard = user.page.keyboard

    def tab_to(name, key="Tab"):
        for _ in range(40):
            keyboard.press(key)
            if user.page.evaluate("document.activeElement.textContent") == name:
                return
        raise AssertionError(f"Tab never reaches {name}")

    tab_to("dog", "Shift+Tab")
    for key in ("ArrowRight", "Enter", "Control+Enter"):
        keyboard.press(key)
    user.finish(1)
    expect(user.page.locator("#caption")).to_have_text("Draw a cat")
    tab_to("Inpaint…")
    keyboard.press("Enter")
    expect(user.page.get_by_role("application", name="Mask")).to_be_focused()
    for key in ("]", "Shift+ArrowRight", "Shift+ArrowRight", "Escape"):
        keyboard.press(key)
    expect(user.field("Prompt")).to_be_focused()
    keyboard.press("Control+Enter")
    user.finish(2)
    mask = pixels(user.download(button="Download mask.png"))
    assert mask[32, 32:44].all() and not mask[:, :20].any()


def test_a_phone_shows_the_picture_and_cancel_without_sideways_scrolling(visit):
    user = visit(color_scheme="dark", **PHONE).quickly().fill({"Prompt": "dog" * 100})
    user.generate()
    for title in ("Start image", "Control", "LoRAs", "Hires", "Sampling"):
        user.unfold(title)
    assert user.page.evaluate("document.documentElement.scrollWidth") <= 360
    user.press("Inpaint…")
    user.page.get_by_role("application", name="Mask").tap()
    user.press("Done")
    expect(user.button("Remove: Mask")).to_be_visible()
    user.fill(ENDLESS).press("Generate")
    for shown in (user.page.locator("#preview"), user.button("Cancel")):
        expect(shown).to_be_in_viewport(ratio=0.99)
    assert user.page.evaluate("document.documentElement.scrollWidth") <= 360
