"""Writing a grammar in llguidance's form of Lark.

Its lexer is greedy and never goes back. So where two literals may come next, neither may begin with the other.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from mlx_notebook.protocol.grammar import JSON_STYLE
from mlx_notebook.protocol.schema_tree import Schema


def split_at_markers(text: str, markers: Iterable[str]) -> list[str]:
    """The text in pieces, each of which is one of the markers or has none in it."""
    pattern = "|".join(map(re.escape, markers)) or "(?!)"
    return list(filter(None, re.split(f"({pattern})", text)))


def any_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Lark:
    """Each method returns an expression, and notes the rules that it needs."""

    def __init__(self, special_ids: Mapping[str, int], end_ids: frozenset[int]) -> None:
        """`special_ids` has the markers that are special tokens. A grammar's text never matches those."""
        self._special_ids, self._end_ids = special_ids, end_ids
        self._rules: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self._rules.items())])

    def rule(self, body: str, name: str = "", lazy: bool = False) -> str:
        """A rule that has a name of its own may refer to itself."""
        name = name or f"rule{len(self._rules)}"
        self._rules[f"{name}[lazy]" if lazy else name] = body
        return name

    def text(self, text: str) -> str:
        return " ".join(
            f"<[{self._special_ids[piece]}]>" if piece in self._special_ids else json.dumps(piece, ensure_ascii=False)
            for piece in split_at_markers(text, self._special_ids)
        )

    def optional(self, text: str) -> str:
        """The text or nothing. A token that ends the reply is left out, as it may follow any whole grammar."""
        return "" if self._special_ids.get(text) in self._end_ids else f"({self.text(text)})?"

    def text_until(self, closing: str) -> str:
        """Any text, and then `closing`."""
        if closing.strip() in self._special_ids:
            return f"/(?s:.+)/? {self.text(closing.strip())}"
        return self.rule(f"/(?s:.*)/ {json.dumps(closing)}", lazy=True)

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE})}")

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Expressions in order, with `separator` between them. Each comes with whether it is required."""
        between = self.text(separator)
        later = [f"({between} {member}){'' if is_required else '?'}" for member, is_required in members]
        starts = []
        for at, (member, is_required) in enumerate(members):
            starts.append(" ".join([member, *later[at + 1 :]]))
            if is_required:
                return any_of(starts)
        return f"{any_of(starts)}?" if starts else ""
