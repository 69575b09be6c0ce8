"""Reduces a cell's outputs to the content that nbval should compare.

For this package's outputs that is their text/plain, so their markup is free to change. An output
can say more in its metadata, under "mlx_notebook":

- `"compared": false` leaves the output out, whether or not the other side has one like it.
- `"aside": TEXT` says that text/plain ends with TEXT, before any mark, which is not compared.
- `"ran_tools": true` has it compared after the cell's other outputs. It stands above what its tools
  display in a live front end, and below that in a headless run.
"""

import copy
import re
from typing import Any

Output = dict[str, Any]  # as nbformat defines it

# IPython prints this at a second Run All, and CI's new kernel never does.
_ALREADY_LOADED = "The mlx_notebook extension is already loaded. To reload it, use:\n  %reload_ext mlx_notebook\n"
# Python prints a warning after the path of the cell's code, which differs in every kernel, and above its line.
_SWEEP_WARNING = re.compile(r"^.*:\d+: SweepWarning: .*\n(  .*\n)?", re.MULTILINE)
# In a kernel that has not loaded the extension, a loop is reported as a warning, which a replayed reply never gives.
_LOOP_WARNING = re.compile(r"^.*:\d+: RuntimeWarning: At the prompt that begins .*\n(  .*\n)?", re.MULTILINE)
# These stand at the top of a sweep or a comparison. They are advice, and better advice must not fail a saved notebook.
_SHOWN_WARNINGS = re.compile(r"\A(.* · sweep of .*\n)?(Warning: .*\n)+")


def comparable(running: list[Output], saved: list[Output]) -> tuple[list[Output], list[Output]]:
    """Return copies of a cell's running and saved outputs, with only their content.

    Outputs that are not this package's come back as they were.
    """
    return _compared(running), _compared(saved)


def _compared(outputs: list[Output]) -> list[Output]:
    """Copy the outputs, without whatever differs from one run or release to the next."""
    kept = []
    for output in map(copy.deepcopy, outputs):
        if "mlx_notebook" in output.get("metadata", {}):
            text, mark = output["data"].get("text/plain", ""), _metadata(output).get("place", {}).get("mark") or {}
            # Only a stale reply should fail. The other marks are about a reply that a headless run gives too.
            text = text if mark.get("kind") == "stale" else text.removesuffix(mark.get("suffix", ""))
            text = text.removesuffix(_metadata(output).get("aside", ""))
            output["data"] = {"text/plain": _SHOWN_WARNINGS.sub(r"\1", text)}
        elif output["output_type"] == "stream" and (printed := output["text"]):
            output["text"] = _LOOP_WARNING.sub("", _SWEEP_WARNING.sub("", printed)).replace(_ALREADY_LOADED, "")
            if not output["text"]:
                continue
        if _metadata(output).get("compared", True):
            kept.append(output)
    return sorted(kept, key=lambda output: bool(_metadata(output).get("ran_tools")))


def _metadata(output: Output) -> dict[str, Any]:
    return output.get("metadata", {}).get("mlx_notebook", {})
