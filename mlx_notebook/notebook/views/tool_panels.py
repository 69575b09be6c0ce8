"""A turn's tool calls, each folded, with its result inside."""

from collections.abc import Callable, Sequence
from html import escape

from mlx_notebook.chat.replies.tool_use import ToolUse, traceback_of
from mlx_notebook.console.tool_wording import call_text
from mlx_notebook.formatting import clip
from mlx_notebook.notebook.views import html

SUMMARY_CHARACTERS = 70
_CODE = "font-family:var(--jp-code-font-family,monospace);font-size:12px"


def calls_html(calls: Sequence[tuple[str, ToolUse]], render: Callable[[str], str], is_running: bool = False) -> str:
    """The calls, each after what the model said before it."""
    return "".join(
        (said and f'<div class="mlxn-said">{render(said)}</div>\n') + _call_panel(use, is_running)
        for said, use in calls
    )


def _call_panel(use: ToolUse, is_running: bool) -> str:
    call, result = call_text(use.name, use.arguments), use.result
    if result is None:
        result = "running…" if is_running else "no result"
    colour = f' style="color:{html.TONES["failed"]}"' if use.error else ""
    summary = f'<span style="{_CODE}">{_brief(call)}</span> → <span{colour}>{_brief(result) or "empty text"}</span>'
    box = f"{_CODE};white-space:pre-wrap;max-height:20em;overflow:auto;margin:0 0 4px"
    texts = {"Call": call, "Result": result, "Traceback, which the model is not sent": traceback_of(use)}
    body = "".join(
        f'<div style="{html.MUTED}">{label}</div><div style="{box}">{escape(text, quote=False)}</div>'
        for label, text in texts.items()
        if text or label == "Result"
    )
    return (
        f'<details class="mlxn-call" style="margin-bottom:6px"><summary style="{html.MUTED};cursor:pointer">'
        f'{summary}</summary><div style="padding:4px 0 0 14px">{body}</div></details>\n'
    )


def _brief(text: str) -> str:
    return escape(clip(" ".join(text.split()), SUMMARY_CHARACTERS))
