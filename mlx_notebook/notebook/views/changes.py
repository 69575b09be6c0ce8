"""What a cell's reply has become since its last run."""

import difflib
from html import escape

from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.formatting import COMPARED_WORDS, WORD
from mlx_notebook.notebook.views import html


def changes_panel(reply: Reply) -> str:
    if not reply.earlier:
        return ""
    if reply.earlier[0].partial_text == reply.partial_text:
        return f'<div style="{html.MUTED}">The same text as on the last run.</div>'
    words = [WORD.findall(version.partial_text) for version in (reply.earlier[0], reply)]
    old, new = (version[:COMPARED_WORDS] for version in words)
    parts = []
    for kind, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        removed, added = escape("".join(old[old_start:old_end])), escape("".join(new[new_start:new_end]))
        if kind == "equal":
            parts.append(added)
        else:
            parts.append(removed and f'<del style="background:rgba(229,57,53,.22)">{removed}</del>')
            parts.append(added and f'<ins style="background:rgba(67,160,71,.25)">{added}</ins>')
    body = f'<div style="white-space:pre-wrap">{"".join(parts)}</div>'
    if max(map(len, words)) > COMPARED_WORDS:
        body += f'<div style="{html.MUTED}">Only the first {COMPARED_WORDS:,} words are compared.</div>'
    return html.panel("What changed since the last run", body, "changes")
