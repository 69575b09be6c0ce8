"""The command line. Each benchmark runs in a process of its own, so that none inherits another's memory or caches."""

import argparse
import importlib
import os
import platform
import subprocess
import sys

from support.hub_models import SMOL, model_folder, pinned_hub

DEFAULT = ["engine", "drafts", "memory", "views", "recordings", "sweeps"]
ON_REQUEST = ["peers", "calibration", "screenshots"]


def run(name: str) -> None:
    """Run one benchmark. Its module lists the Hub models that it needs in `MODELS`, if that is not just `SMOL`."""
    print(f"\n{name} ({platform.system()} {platform.machine()}, {os.cpu_count()} cores)", flush=True)
    benchmark = importlib.import_module(f"benchmarks.{name}")
    with pinned_hub({model: model_folder(model) for model in getattr(benchmark, "MODELS", [SMOL])}):
        benchmark.main()


parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure mlx_notebook against its targets.")
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"default: {' '.join(DEFAULT)}; also: {' '.join(ON_REQUEST)}"
)
names = parser.parse_args().names or DEFAULT
if unknown := set(names) - {*DEFAULT, *ON_REQUEST}:
    parser.error(f"there is no benchmark {min(unknown)}")

if len(names) == 1:
    run(names[0])
else:
    sys.exit(max(abs(subprocess.call([sys.executable, "-m", "benchmarks", name])) for name in names))
