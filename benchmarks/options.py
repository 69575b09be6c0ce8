"""The command-line options that `peers` and `threads` share."""

import argparse
import sys

from benchmarks.common import require
from benchmarks.converted import GGUF_TYPES, MODELS, cache_folder
from benchmarks.workloads import FULL, SMALL


def option_parser(name: str, description: str, models: list[str], bits: list[int]) -> argparse.ArgumentParser:
    """A parser for `models`, `bits` and `sizes`, with the given defaults."""
    require(sys.platform == "linux", f"The {name} benchmark measures the CPU runner, and needs Linux.")
    epilog = f"Converted models are kept in {cache_folder()}."
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=description, epilog=epilog)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=models, help="default: %(default)s")
    parser.add_argument("--bits", nargs="+", type=int, choices=GGUF_TYPES, default=bits, help="default: %(default)s")
    parser.add_argument(
        "--small",
        dest="sizes",
        action="store_const",
        const=SMALL,
        default=FULL,
        help="cut the workloads down, to check that the benchmark runs; its timings then mean nothing",
    )
    return parser
