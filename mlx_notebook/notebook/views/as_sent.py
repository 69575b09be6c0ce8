"""What a templated cell sent, folded. nbval does not compare it."""

from typing import NamedTuple

from mlx_notebook.formatting import plural
from mlx_notebook.notebook.views import html

SAVED_CHARACTERS = 100_000


class AsSent(NamedTuple):
    """Each is None where the cell's source already shows it."""

    message: str | None = None
    system: str | None = None
    examples: str | None = None

    def as_html(self, whose: str = "") -> str:
        texts = {f"System prompt {whose}as sent": self.system, f"Examples {whose}as sent": self.examples}
        texts[f"Message {whose}as sent"] = self.message
        return "".join(_panel(summary, text) for summary, text in texts.items() if text is not None)


def examples_text(texts: list[str]) -> str:
    """`texts` are each example's message, and then its answer."""
    return "\n\n".join(f"{asked}\n→ {answer}" for asked, answer in zip(texts[::2], texts[1::2], strict=False))


def _panel(summary: str, text: str) -> str:
    if (more := len(text) - SAVED_CHARACTERS) > 0:
        text = f"{text[:SAVED_CHARACTERS]}\n\n[Not saved here: {plural(more, 'more character')}.]"
    return html.panel(summary, f'<div style="max-height:20em;overflow:auto">{html.plain(text)}</div>', "sent")
