"""Each benchmark runs in a process of its own, so that none inherits another's memory or caches."""

import argparse
import importlib
import os
import platform
import subprocess
import sys

DEFAULT = ["engine", "drafts", "memory", "views", "recordings", "sweeps"]
ON_REQUEST = ["peers", "calibration", "screenshots"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure mlx_notebook against its targets.")
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"default: {' '.join(DEFAULT)}; also: {' '.join(ON_REQUEST)}"
)
names = parser.parse_args().names or DEFAULT
if unknown := set(names) - {*DEFAULT, *ON_REQUEST}:
    parser.error(f"there is no benchmark {min(unknown)}")

if len(names) == 1:
    print(f"\n{names[0]} ({platform.system()} {platform.machine()}, {os.cpu_count()} cores)", flush=True)
    importlib.import_module(f"benchmarks.{names[0]}").main()
else:
    sys.exit(max(abs(subprocess.call([sys.executable, "-m", "benchmarks", name])) for name in names))
