"""What a cell's reply has become since its last run."""

import difflib
import re
from html import escape

from mlx_notebook.chat.reply import Reply
from mlx_notebook.notebook.views import html

MAX_WORDS = 4000  # the comparison is quadratic at worst


def changes_panel(reply: Reply) -> str:
    if not reply.earlier:
        return ""
    old, new = (re.findall(r"\S+\s*|\s+", r.partial_text)[:MAX_WORDS] for r in (reply.earlier[0], reply))
    if old == new:
        return f'<div style="{html.MUTED}">The same text as on the last run.</div>'
    parts = []
    for kind, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        removed, added = escape("".join(old[old_start:old_end])), escape("".join(new[new_start:new_end]))
        if kind == "equal":
            parts.append(added)
        else:
            parts.append(removed and f'<del style="background:rgba(229,57,53,.22)">{removed}</del>')
            parts.append(added and f'<ins style="background:rgba(67,160,71,.25)">{added}</ins>')
    body = f'<div style="white-space:pre-wrap">{"".join(parts)}</div>'
    return html.panel("What changed since the last run", body, "changes")
