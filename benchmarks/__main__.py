"""The command line. Each benchmark runs in a process of its own, so that none inherits another's memory or caches."""

import argparse
import importlib
import os
import platform
import subprocess
import sys

from support.hub_models import SMOL, model_folder, pinned_hub

DEFAULT = [
    "engine",
    "device",
    "drafts",
    "disk",
    "images",
    "memory",
    "views",
    "recordings",
    "sweeps",
    "examples",
    "remote",
    "growth",
    "tracking",
]
ON_REQUEST = ["peers", "threads", "calibration", "screenshots"]
# These choose their models by options of their own, and load them from folders.
WITH_OPTIONS = ["peers", "threads"]


def run(name: str, options: list[str]) -> None:
    """Run one benchmark. Its module lists the Hub models that it needs in `MODELS`, if that is not just `SMOL`."""
    print(f"\n{name} ({platform.system()} {platform.machine()}, {os.cpu_count()} cores)", flush=True)
    # The user's disk cache must stay as it is, and a prompt that it held would not be cold. Children inherit this.
    os.environ["MLX_NOTEBOOK_DISK_CACHE"] = "0"
    benchmark = importlib.import_module(f"benchmarks.{name}")
    if name in WITH_OPTIONS:
        benchmark.main(options)
        return
    with pinned_hub({model: model_folder(model) for model in getattr(benchmark, "MODELS", [SMOL])}):
        benchmark.main()


parser = argparse.ArgumentParser(
    prog="python -m benchmarks",
    description="Measure mlx_notebook against its targets.",
    epilog=f"Named alone, {' and '.join(WITH_OPTIONS)} take options: see `python -m benchmarks NAME --help`.",
)
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"default: {' '.join(DEFAULT)}; also: {' '.join(ON_REQUEST)}"
)
arguments, options = sys.argv[1:], []
if len(arguments) > 1 and arguments[0] in WITH_OPTIONS and arguments[1].startswith("-"):
    arguments, options = arguments[:1], arguments[1:]
names = parser.parse_args(arguments).names or DEFAULT
if unknown := set(names) - {*DEFAULT, *ON_REQUEST}:
    parser.error(f"there is no benchmark {min(unknown)}")

if len(names) == 1:
    run(names[0], options)
else:
    sys.exit(max(abs(subprocess.call([sys.executable, "-m", "benchmarks", name])) for name in names))
