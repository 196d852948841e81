import os
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from tests.page.visitor import Visitor
from tests.support.paths import SUNSET
from tests.support.processes import serving

_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-gpu",  # imitating one is slower than drawing without
)


@pytest.fixture(scope="module")
def browser_arguments():
    """Further flags for Chromium. A test module can override this fixture."""
    return ()


@pytest.fixture(scope="module")
def browser(browser_arguments):
    """One for each module, since Playwright's running event loop would break asyncio's tests."""
    missing = pytest.fail if os.environ.get("ORTDIFFUSION_REQUIRE_BROWSER") else pytest.skip
    try:
        from playwright.sync_api import expect, sync_playwright
    except ImportError:
        missing("the page's tests need the playwright package")
    if not (path := shutil.which("chromium")):
        missing("the page's tests need chromium on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*_FLAGS, *browser_arguments])


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """serve(*flags): the demo's server, with the LoRA `sunset`. Gives the page's address."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "models" / "loras").mkdir(parents=True)
    shutil.copy(SUNSET, folder / "models" / "loras")

    @contextmanager
    def start(*flags):
        with serving("-m", "demo", "--provider", "cpu", *flags, folder=folder) as url:
            yield url.removesuffix("v1")

    return start


@pytest.fixture(scope="session")
def site(serve):
    with serve() as address:
        yield address


def _new_page(browser, **options):
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"], **options)


@pytest.fixture(scope="module")
def shared_page(browser):
    """Tests take turns with one window, since opening another takes about a second."""
    return _new_page(browser)


@pytest.fixture
def visit(browser, request):
    """visit(): a `Visitor` with empty storage, who isn't new. Options give it a window of its own.

    The test fails if the page logs an error, or asks another origin for anything.
    """
    visitors = []
    with ExitStack() as stack:

        def start(address=None, *, is_new=False, script=None, **options):
            if visitors or script or options:
                page = stack.enter_context(_new_page(browser, **options))
            else:
                page = request.getfixturevalue("shared_page")
            if script:
                page.add_init_script(script)
            visitors.append(visitor := Visitor(page, address or request.getfixturevalue("site")))
            stack.callback(visitor.leave)
            return visitor.arrive(is_new)

        yield start
    assert [fault for each in visitors for fault in each.faults] == []


@pytest.fixture
def user(visit):
    """A visitor whose form is set to draw quickly."""
    return visit().quickly()
