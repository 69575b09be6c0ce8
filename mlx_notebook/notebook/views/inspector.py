"""%chat inspect: the prompt as the model saw it, and how sure it was of each token of the reply."""

import json
import math
from html import escape
from importlib.resources import files

from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.console import wording
from mlx_notebook.formatting import plural
from mlx_notebook.notebook import line_grammar as line
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.branch_cell import branch_cell
from mlx_notebook.notebook.views.changes import changes_panel
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Token

MAX_PROMPT_TOKENS = 8192
REUSED, COMPUTED = (
    ("rgba(67,160,71,.16)", "rgba(67,160,71,.3)"),
    ("rgba(30,136,229,.18)", "rgba(30,136,229,.34)"),
)
TOKENS = "white-space:pre-wrap;font-family:var(--jp-code-font-family,monospace);font-size:12px;line-height:1.7"


def inspection(runtime: Runtime, session: str, turn: Turn) -> html.Bundle:
    feed = turn.feed
    if not feed.prompt_ids:
        raise ChatError(f"The last turn of {session} never reached the model. {wording.ending(feed)}")
    ids, cached = feed.prompt_ids.tolist(), feed.cached_tokens
    labels = runtime.router.token_labels(turn.model, ids, feed.ending) or [f"{id} " for id in ids]
    prompt_title = f"Prompt: {plural(len(ids), 'token')}, {cached:,} reused and {len(ids) - cached:,} computed"
    reply_title = f"Reply: {wording.statistics(feed) or 'no tokens'}"
    static = files("mlx_notebook") / "static"
    head, tail = branch_cell(session, turn, runtime.defaults)
    body = (
        f"<style>{(static / 'inspector.css').read_text(encoding='utf-8')}</style>"
        f"<div><b>{prompt_title}</b></div>"
        f'<div style="{html.MUTED}"><span style="background:{REUSED[1]}">reused</span> '
        f'<span style="background:{COMPUTED[1]};text-decoration:underline dotted">computed</span> '
        f"{escape(feed.cache_note)}</div>{_prompt(ids, labels, cached)}"
        f"<div><b>{escape(reply_title)}</b></div>"
        f'<div style="{html.MUTED}">Redder tokens were less likely. Point at one, or use the arrow keys, '
        "to see what else could have come.</div>"
        f'<div class="mlxn-tokens" role="group" aria-label="The reply\'s tokens" style="{TOKENS}" '
        f'data-head="{escape(head)}" data-tail="{escape(tail)}">{escape(feed.lead)}'
        f"{''.join(map(_token, feed.tokens))}</div>"
        f"{html.note(wording.ending(feed), 'plain')}{changes_panel(turn.reply)}"
        f"<script>{(static / 'inspector.js').read_text(encoding='utf-8')}</script>"
    )
    text = [wording.heading(turn), f"{prompt_title}. {feed.cache_note}"]
    text += ["[reused]" + "".join(labels[:cached]), "[computed]" + "".join(labels[cached:]), reply_title]
    text += [f"{_name(token)!r:<20} {_chance(token.logprob):>6}   {_rivals(token)}" for token in feed.tokens]
    return html.bundle("\n".join(text), html.frame(wording.heading(turn), body))


def _prompt(ids: list[int], labels: list[str], cached: int) -> str:
    spans = []
    start = max(len(ids) - MAX_PROMPT_TOKENS, 0)
    for at in range(start, len(ids)):
        kind, shades = ("reused", REUSED) if at < cached else ("computed", COMPUTED)
        underline = "" if at < cached else ";text-decoration:underline dotted"
        spans.append(
            f'<span class="mlxn-{kind}" title="{ids[at]}" style="background:{shades[at % 2]}{underline}">'
            f"{_visible(labels[at])}</span>"
        )
    skipped = f"<i>({plural(start, 'earlier token')} not shown)</i> " if start else ""
    # Reversed, so that it opens scrolled to its end, where the computed tokens are.
    box = "max-height:240px;overflow:auto;display:flex;flex-direction:column-reverse;margin:4px 0 10px"
    return f'<div tabindex="0" style="{box}"><div style="{TOKENS}">{skipped}{"".join(spans)}</div></div>'


def _token(token: Token) -> str:
    options = [[other.text, _chance(other.logprob), line.escape(other.text)] for other in token.top]
    doubt = 0.6 * (1 - math.exp(token.logprob))
    return (
        f'<span class="mlxn-token" title="{escape(f"{_chance(token.logprob)}; {_rivals(token)}")}" '
        f'data-typed="{escape(line.escape(token.text))}" data-chance="{_chance(token.logprob)}" '
        f'data-top="{escape(json.dumps(options))}" style="background:rgba(229,57,53,{doubt:.2f})">'
        f"{_visible(_name(token))}</span>"
    )


def _name(token: Token) -> str:
    """An end token adds no text, but the alternatives know what it is called."""
    return token.text or next((other.text for other in token.top if other.id == token.id), "∅")


def _rivals(token: Token) -> str:
    return ", ".join(f"{other.text!r} {_chance(other.logprob)}" for other in token.top if other.id != token.id)


def _chance(logprob: float) -> str:
    return f"{math.exp(logprob):.1%}"


def _visible(text: str) -> str:
    return escape(text).replace("\n", "↵\n")
