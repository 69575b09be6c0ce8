"""Reduces a cell's outputs to the content that nbval should compare.

For this package's outputs that is their text/plain, so their markup is free to change. An output
can say more in its metadata, under "mlx_notebook":

- `"compared": false` leaves the output out, whether or not the other side has one like it.
- `"aside": TEXT` says that text/plain holds TEXT, which is not compared.
- `"ran_tools": true` has it compared after the cell's other outputs. It stands above what its tools
  display in a live front end, and below that in a headless run.
- `"format": N` numbers the layout of text/plain, and is 1 if absent. Under nbval a running output
  also has `"text_in_format": {"1": TEXT}`, its content in each earlier layout, with no aside.
  A saved output is compared with the text in its own format.
"""

import copy
import re
from typing import Any

Output = dict[str, Any]  # as nbformat defines it

# Version 0.1.0 left no mark in the metadata of most outputs, so those are recognised by their text.
_UNMARKED_HTML = '<div class="mlxn '
_UNMARKED_INSPECTOR = '<div class="mlxn-tokens"'
_PRINTED_STATUS = re.compile(
    r"Back end  .*\n(Model     .*\n)*Requests  .*\nCache     .*\nHit rate  .*\n(Replies will be slow.*\n)?"
)
# IPython prints this at a second Run All, and CI's new kernel never does.
_ALREADY_LOADED = "The mlx_notebook extension is already loaded. To reload it, use:\n  %reload_ext mlx_notebook\n"
# Python prints a warning after the path of the cell's code, which differs in every kernel, and above its line.
_SWEEP_WARNING = re.compile(r"^.*:\d+: SweepWarning: .*\n(  .*\n)?", re.MULTILINE)
# In a kernel that has not loaded the extension, a loop is reported as a warning, which a replayed reply never gives.
_LOOP_WARNING = re.compile(r"^.*:\d+: RuntimeWarning: At the prompt that begins .*\n(  .*\n)?", re.MULTILINE)
_NOT_COMPARED = (_PRINTED_STATUS, _SWEEP_WARNING, _LOOP_WARNING)


def comparable(running: list[Output], saved: list[Output]) -> tuple[list[Output], list[Output]]:
    """Return copies of a cell's running and saved outputs, with only their content.

    Outputs that are not this package's come back as they were.
    """
    running, saved = _compared(running), _compared(saved)
    saved_formats = (_metadata(output).get("format", 1) for output in filter(_is_ours, saved))
    for output in filter(_is_ours, running):
        _keep_only_content(output, next(saved_formats, None))
    for output in filter(_is_ours, saved):
        _keep_only_content(output)
    return running, saved


def _compared(outputs: list[Output]) -> list[Output]:
    """Copy the outputs, without those that differ from one run to the next."""
    kept = []
    for output in map(copy.deepcopy, outputs):
        if output["output_type"] == "stream":
            printed = output["text"]
            for pattern in _NOT_COMPARED:
                output["text"] = pattern.sub("", output["text"])
            output["text"] = output["text"].replace(_ALREADY_LOADED, "")
            if printed and not output["text"]:
                continue
        is_inspector = _is_ours(output) and _UNMARKED_INSPECTOR in _html(output)
        if _metadata(output).get("compared", not is_inspector):
            kept.append(output)
    return sorted(kept, key=lambda output: bool(_metadata(output).get("ran_tools")))


def _keep_only_content(output: Output, format: int | None = None) -> None:
    metadata = _metadata(output)
    text = output["data"].get("text/plain", "")
    if aside := metadata.get("aside"):
        text = "".join(text.rsplit(aside, 1))
    output["data"] = {"text/plain": metadata.get("text_in_format", {}).get(str(format), text)}


def _is_ours(output: Output) -> bool:
    return "mlx_notebook" in output.get("metadata", {}) or _html(output).startswith(_UNMARKED_HTML)


def _metadata(output: Output) -> dict[str, Any]:
    return output.get("metadata", {}).get("mlx_notebook", {})


def _html(output: Output) -> str:
    return output.get("data", {}).get("text/html", "")
