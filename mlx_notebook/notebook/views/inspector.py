"""%chat inspect: the prompt as the model saw it, and how sure it was of each token of the reply."""

import json
import math
from html import escape

from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.console import wording
from mlx_notebook.formatting import plural
from mlx_notebook.notebook import line_grammar as line
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.branch_cell import branch_cell, obstacle_to_branching
from mlx_notebook.notebook.views.changes import changes_panel
from mlx_notebook.notebook.views.direction import lean
from mlx_notebook.notebook.views.token_choices import Choice, Position, positions
from mlx_notebook.notebook.views.token_labels import to_html, to_texts
from mlx_notebook.protocol.errors import ChatError

MAX_PROMPT_TOKENS = 8192
REUSED, COMPUTED = (
    ("rgba(67,160,71,.16)", "rgba(67,160,71,.3)"),
    ("rgba(30,136,229,.18)", "rgba(30,136,229,.34)"),
)
TOKENS = "white-space:pre-wrap;font-family:var(--jp-code-font-family,monospace);font-size:12px;line-height:1.7"


def inspection(runtime: Runtime, session: str, turn: Turn) -> html.Bundle:
    """The output of `%chat inspect`. nbval leaves it out, as its timings and cache counts differ between runs."""
    feed = turn.steps[-1].feed if turn.runs_tools and turn.steps else turn.feed
    if turn.model.base_url:
        raise ChatError(
            f"The last turn of {session} went to a server, which does not show its prompt. "
            "Read the reply's .tokens, or run it with --base-url local."
        )
    if not feed.prompt_ids:
        raise ChatError(f"The last turn of {session} never reached the model. {wording.ending(feed)}")
    ids, cached = list(feed.prompt_ids), feed.cached_tokens
    written = [token.id for token in feed.tokens if token.id is not None]
    known = runtime.router.token_labels(turn.model, ids + written, feed.ending)
    labels = to_texts(known[: len(ids)]) if known else [f"{id} " for id in ids]
    reply = list(positions(feed, turn.options, known and known[len(ids) :]))
    prompt_title = f"Prompt: {plural(len(ids), 'token')}, {cached:,} reused and {len(ids) - cached:,} computed"
    reply_title = f"Reply: {wording.statistics(feed) or 'no tokens'}"
    if len(turn.steps) > 1:
        prompt_title = f"Step {len(turn.steps)}, the turn's last. {prompt_title}"
    cell = branch_cell(session, turn, runtime.defaults)
    body = (
        f"<style>{html.static('inspector.css')}</style>"
        f"<div><b>{prompt_title}</b></div>"
        f'<div style="{html.MUTED}"><span style="background:{REUSED[1]}">reused</span> '
        f'<span style="background:{COMPUTED[1]};text-decoration:underline dotted">computed</span> '
        f"{escape(feed.cache_note)}</div>{_prompt(ids, labels, cached)}"
        f"<div><b>{escape(reply_title)}</b></div>"
        f'<div style="{html.MUTED}">Redder tokens were less likely. Point at one, or use the arrow keys, '
        "to see what else could have come. Marks such as ‹e4 bd› are bytes of a character that takes several tokens."
        f"</div>{_reply(reply, feed.lead, *cell, obstacle_to_branching(turn))}"
        f"{html.note(wording.ending(feed), 'plain')}{changes_panel(turn.reply)}"
        f"<script>{html.static('inspector.js')}</script>"
    )
    text = [wording.heading(turn), f"{prompt_title}. {feed.cache_note}"]
    text += ["[reused]" + "".join(labels[:cached]), "[computed]" + "".join(labels[cached:]), reply_title]
    text += [f"{at.name!r:<20} {_chance(at.token.logprob):>6}   {_rivals(at)}" for at in reply]
    return html.bundle("\n".join(text), html.frame(wording.heading(turn), body), compared=False)


def _prompt(ids: list[int], labels: list[str], cached: int) -> str:
    spans = []
    start = max(len(ids) - MAX_PROMPT_TOKENS, 0)
    for at in range(start, len(ids)):
        kind, shades = ("reused", REUSED) if at < cached else ("computed", COMPUTED)
        underline = "" if at < cached else ";text-decoration:underline dotted"
        spans.append(
            f'<span class="mlxn-{kind}" title="{ids[at]}" style="background:{shades[at % 2]}{underline}">'
            f"{to_html(labels[at])}</span>"
        )
    skipped = f"<i>({plural(start, 'earlier token')} not shown)</i> " if start else ""
    # A reversed column opens scrolled to its end, which is where the computed tokens are.
    box = "max-height:240px;overflow:auto;display:flex;flex-direction:column-reverse;margin:4px 0 10px"
    return f'<div tabindex="0" style="{box}"><div style="{TOKENS}">{skipped}{"".join(spans)}</div></div>'


def _reply(reply: list[Position], lead: str, head: str, tail: str, obstacle: str) -> str:
    """js/src/inspector.js makes a branch's cell from `head`, each earlier token as typed, the choice and `tail`."""
    spans, room = [], line.MAX_LINE - len(head) - len('"')
    for position in reply:
        token, typed = position.token, line.escape(position.token.text)
        chance, doubt = _chance(token.logprob), 0.6 * (1 - math.exp(token.logprob))
        choices = json.dumps([_offer(choice, room, obstacle) for choice in position.choices], ensure_ascii=False)
        spans.append(
            f'<span class="mlxn-token" title="{escape(f"{chance}; {_rivals(position)}")}" '
            f'data-typed="{escape(typed)}" data-chance="{chance}" data-name="{escape(position.name)}" '
            f'data-top="{escape(choices)}" style="background:rgba(229,57,53,{doubt:.2f})">'
            f"{to_html(position.name)}</span>"
        )
        room -= len(typed)
    direction = "rtl" if lean(lead + "".join(position.token.text for position in reply)) > 0 else "ltr"
    return (
        f'<div class="mlxn-tokens" role="group" aria-label="The reply\'s tokens" dir="{direction}" style="{TOKENS}" '
        f'data-head="{escape(head)}" data-tail="{escape(tail)}">{escape(lead)}{"".join(spans)}</div>'
    )


def _offer(choice: Choice, room: int, obstacle: str) -> list[str]:
    """A choice's name, its chance, the text to type for it, and what stands in the way, if anything does."""
    typed = line.escape(choice.text)
    obstacle = obstacle or choice.obstacle or ("too far in for one --prefill" if len(typed) > room else "")
    return [choice.name, _chance(choice.logprob), "" if obstacle else typed, obstacle]


def _rivals(position: Position) -> str:
    pairs = zip(position.token.top, position.choices, strict=True)
    return ", ".join(
        f"{choice.name!r} {_chance(choice.logprob)}" for top, choice in pairs if top.id != position.token.id
    )


def _chance(logprob: float) -> str:
    return f"{math.exp(logprob):.1%}"
