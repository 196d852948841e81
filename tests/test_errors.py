"""The install commands in messages."""

import re
import shlex
import subprocess
import sys

import pytest

from ortdiffusion.errors import SetupError, install_command
from ortdiffusion.runtime.engine import selection
from ortdiffusion.runtime.engine.providers import PROVIDERS


def test_pip_finds_an_extra_in_the_installed_package_without_an_index():
    pytest.importorskip("fastapi")
    command = shlex.split(install_command("serve").strip("`"))
    done = subprocess.run(
        [sys.executable, "-m", *command, "--dry-run", "--no-index"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "satisfied: fastapi" in done.stdout


def test_the_wheel_that_would_be_overwritten_is_uninstalled_first():
    (wheel,) = selection.installed_wheels()
    missing = next(r for r in PROVIDERS.values() if r.extra and not selection.is_installed(r))
    commands = f'`pip uninstall {wheel}`, then `pip install "ortdiffusion[{missing.extra}]"`'
    with pytest.raises(SetupError, match=re.escape(commands)):
        selection.check_starts(missing)
