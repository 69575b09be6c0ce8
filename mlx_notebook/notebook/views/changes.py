"""What a cell's reply has become since its last run."""

import difflib
import re
from html import escape

from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.notebook.views import html

# The comparison is quadratic at worst, so it stops after this many words.
MAX_WORDS = 4000
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3000-\u9fff\uff00-\uffef]|[^\s\u3000-\u9fff\uff00-\uffef]+\s*|\s+")


def changes_panel(reply: Reply) -> str:
    if not reply.earlier:
        return ""
    if reply.earlier[0].partial_text == reply.partial_text:
        return f'<div style="{html.MUTED}">The same text as on the last run.</div>'
    words = [_WORD.findall(version.partial_text) for version in (reply.earlier[0], reply)]
    old, new = (version[:MAX_WORDS] for version in words)
    parts = []
    for kind, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        removed, added = escape("".join(old[old_start:old_end])), escape("".join(new[new_start:new_end]))
        if kind == "equal":
            parts.append(added)
        else:
            parts.append(removed and f'<del style="background:rgba(229,57,53,.22)">{removed}</del>')
            parts.append(added and f'<ins style="background:rgba(67,160,71,.25)">{added}</ins>')
    body = f'<div style="white-space:pre-wrap">{"".join(parts)}</div>'
    if max(map(len, words)) > MAX_WORDS:
        body += f'<div style="{html.MUTED}">Only the first {MAX_WORDS:,} words are compared.</div>'
    return html.panel("What changed since the last run", body, "changes")
