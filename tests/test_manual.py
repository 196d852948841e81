"""The README and docs/: their commands and snippets run, and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from ortdiffusion.cli import make_app
from ortdiffusion.runtime.engine.providers import PROVIDERS
from tests.support.paths import DEMO_SOURCE, ROOT, SUNSET
from tests.support.processes import serving

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*) ?(.*)\n((?s:.*?))^```$", re.MULTILINE)
SHOWN_URL = "http://127.0.0.1:8000"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def check_flags(line):
    name, *arguments = shlex.split(line, comments=True)[1:]
    typer.main.get_command(make_app()).commands[name].make_context(name, arguments)


@each_page
def test_a_pages_blocks_run_in_order(page, cli):
    shutil.copytree(DEMO_SOURCE, "models/demo-source")
    shutil.copytree(SUNSET.parent, "samples/inputs")
    url = SHOWN_URL
    with ExitStack() as servers:
        for language, note, text in BLOCK.findall(page.read_text("utf-8")):
            assert language in ("", "sh", "python", "csv")
            if note.startswith("file="):
                Path(note.removeprefix("file=")).write_text(text)
            elif language == "python":
                exec(text.replace(SHOWN_URL, url), {})
            for line in text.splitlines() if language == "sh" else ():
                if not line.startswith("ortdiffusion "):
                    assert note or subprocess.run(line, shell=True).returncode == 0, line
                elif note == "server":
                    url = servers.enter_context(serving(*shlex.split(line)[2:])).removesuffix("/v1")
                elif note:
                    check_flags(line)
                else:
                    status, _, messages = cli(*shlex.split(line, comments=True)[1:])
                    assert status == 0, messages


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    for page in PAGES[1:]:
        assert f"]({page.relative_to(ROOT).as_posix()})" in readme


def test_install_commands_name_every_extra_and_no_other():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    named = ",".join(re.findall(r'pip install "\.\[(.*?)\]"', manual)).split(",")
    assert {*named, "dev"} == set(extras)


def test_every_provider_has_a_row():
    page = (ROOT / "docs" / "providers.md").read_text("utf-8")
    first_cells = re.findall(r"^\| (.*?) \|", page, re.MULTILINE)
    assert set(PROVIDERS) <= set(re.findall(r"`(.*?)`", " ".join(first_cells)))
