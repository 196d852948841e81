"""Build script.py into dist/dog/, an app that needs no Python. Needs `pip install pyinstaller`."""

import subprocess
import sys
from pathlib import Path

script = Path(__file__).with_name("script.py")
# --collect-data adds the demo model and the kernels' hook. Build where only ortdiffusion[cpu] is
# installed, or torch may come along.
options = ["--name", "dog", "--collect-data", "ortdiffusion", "--noconfirm", "--log-level", "WARN"]
subprocess.run([sys.executable, "-m", "PyInstaller", *options, script], check=True)
