"""Speed and memory targets, each a ratio measured in one run: `python -m benchmarks --help`."""

import sys
from pathlib import Path

# The benchmarks share the tests' tiny models, scripted engine and JupyterLab driver.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
