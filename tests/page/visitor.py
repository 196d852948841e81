"""A person at the page, who finds its controls by their labels."""

import base64
import re
from pathlib import Path

import numpy as np
from PIL import Image

QUICK = {"Prompt": "Draw a dog", "Width": 64, "Height": 64, "Steps": 2}
ENDLESS = {"Width": 384, "Height": 384, "Steps": 500, "Count": 10}  # takes minutes
_TRANSFER = """([files, type, selector]) => {
    const data = new DataTransfer();
    for (const [name, text] of files) {
        data.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
    }
    const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    const event = new (type === "drop" ? DragEvent : ClipboardEvent)(type, options);
    document.querySelector(selector).dispatchEvent(event);
}"""
_FORGET = """(isNew) => new Promise((resolve) => {
    localStorage.clear();
    if (!isNew) localStorage["ortdiffusion.visited"] = true;
    indexedDB.deleteDatabase("ortdiffusion").onsuccess = () => resolve();
})"""
# A read waits for the writes before it, which only a script can reload quickly enough to lose.
_SAVED = """() => new Promise((resolve) => {
    indexedDB.open("ortdiffusion").onsuccess = ({target}) => {
        target.result.transaction("form").objectStore("form").count().onsuccess = () => resolve();
    };
})"""


def expect(*arguments):
    """Imported late, so that the tests can be collected, and skipped, without Playwright."""
    from playwright.sync_api import expect

    return expect(*arguments)


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def same(first, second):
    return np.array_equal(pixels(first), pixels(second))


class Visitor:
    def __init__(self, page, address):
        self.page, self.faults = page, []
        self.tiles, self.notices = page.locator("#gallery button"), page.locator("#notices")
        self._address = address
        self._listeners = {
            "pageerror": lambda error: self.faults.append(str(error)),
            "console": self._note_message,
            "request": self._note_request,
        }

    def arrive(self, is_new):
        if self.page.url != self._address:
            self.page.goto(f"{self._address}page/icon.svg")  # the same origin, with no script
        self.page.evaluate(_FORGET, is_new)
        for event, listener in self._listeners.items():
            self.page.on(event, listener)
        self.page.goto(self._address)
        self._wait_for_form()
        return self

    def leave(self):
        for event, listener in self._listeners.items():
            self.page.remove_listener(event, listener)
        self.page.unroute_all()
        self.page.evaluate("document.querySelector('#cancel')?.click()")

    def _note_message(self, message):
        # Chromium itself logs each error status and lost connection, which tests cause on purpose.
        # It also seeks a favicon for the bare SVG that `arrive` opens.
        is_expected = re.search(r"/v1/|/favicon\.ico$", message.location["url"])
        if message.type == "error" and not is_expected:
            self.faults.append(message.text)

    def _note_request(self, request):
        if not request.url.startswith((self._address, f"blob:{self._address}", "data:")):
            self.faults.append(request.url)

    def _wait_for_form(self):
        """Until the server has answered, in one way or another."""
        self.page.wait_for_selector("#model:enabled, #key-dialog[open], #notice-server")

    def reload(self):
        self.page.evaluate(_SAVED)
        self.page.reload()
        self._wait_for_form()

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def fold(self, title):
        return self.page.locator("details", has=self.page.locator("summary", has_text=title))

    def unfold(self, title):
        self.fold(title).locator("summary").press("Enter")

    def fill(self, values):
        for label, value in values.items():
            self.field(label).fill(str(value))
        return self

    def quickly(self):
        return self.fill(QUICK)

    def finish(self, count):
        """Wait until the job is over, and there are this many results."""
        expect(self.tiles).to_have_count(count)
        expect(self.page.locator("#progress")).to_be_hidden()

    def generate(self, adds=1):
        count = self.tiles.count()
        self.press("Generate")
        self.finish(count + adds)

    def download(self, path=None, button="Download"):
        with self.page.expect_download() as started:
            self.press(button)
        started.value.save_as(path := Path(path or started.value.suggested_filename))
        return path

    def copied(self, kind):
        self.page.evaluate("document.querySelector('#notice-copied')?.remove()")
        self.press(f"Copy as {kind}")
        expect(self.notices).to_contain_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def drop(self, *paths, on="body", event="drop"):
        files = [[Path(p).name, base64.b64encode(Path(p).read_bytes()).decode()] for p in paths]
        self.page.evaluate(_TRANSFER, [files, event, on])

    def choose(self, button, *paths):
        with self.page.expect_file_chooser() as chooser:
            self.press(button)
        chooser.value.set_files(paths)

    def expect_beside(self, control, text):
        expect(control).to_have_accessible_description(re.compile(text))

    def sent(self):
        """Generate, and return the request's fields."""
        with self.page.expect_request("**/v1/jobs") as request:
            self.generate()
        return request.value.post_data_json
