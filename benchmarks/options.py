"""The command-line options that `peers` and `threads` share."""

import argparse
import sys

from benchmarks.common import require
from benchmarks.converted import GGUF_TYPES, MODELS, cache_folder
from benchmarks.workloads import FULL, SMALL


def option_parser(name: str, description: str) -> argparse.ArgumentParser:
    """A parser for `models`, `bits` and `sizes`."""
    require(sys.platform == "linux", f"The {name} benchmark measures the CPU runner, and needs Linux.")
    epilog = f"Converted models are kept in {cache_folder()}."
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=description, epilog=epilog)
    parser.add_argument("--models", nargs="+", choices=MODELS, help="with only --bits: SmolLM2-135M")
    parser.add_argument("--bits", nargs="+", type=int, choices=GGUF_TYPES, help="with only --models: 4")
    parser.add_argument(
        "--small",
        dest="sizes",
        action="store_const",
        const=SMALL,
        default=FULL,
        help="cut the workloads down, to check that the benchmark runs; its timings then mean nothing",
    )
    return parser


def chosen_models(options: argparse.Namespace, usual: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """Each model with its bits: the usual pairs, or else every pair of those that the options name."""
    if not (options.models or options.bits):
        return usual
    return [(model, bits) for model in options.models or ["SmolLM2-135M"] for bits in options.bits or [4]]
