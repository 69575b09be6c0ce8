"""The conversations that a page shows, where they run through replies that an earlier kernel saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mlx_notebook.chat.log.digests import EMPTY, conversation_digest, entry_digest, extended
from mlx_notebook.chat.log.operations import Named
from mlx_notebook.chat.log.session_state import SessionState

Link = Mapping[str, Any]
Sessions = Mapping[Named, SessionState]
_STALE = "stale"  # in place of the digest of a conversation that nothing may follow


class OnPage(NamedTuple):
    """Throughout, None stands for what cannot be known. It never marks a reply, as a false mark would fail in CI."""

    digests: Mapping[str | None, str | None] = {}  # of the sessions whose last change was not this kernel's
    turns: tuple[Any, ...] = ()  # the digests of the saved turns that are not stale, as nested pairs

    def follows(self, link: Link, sessions: Sessions) -> bool | None:
        """Whether the conversation above a saved reply is the one that it continued."""
        if "needs" in link and not self._may_have_turn(link["needs"], sessions):
            return False
        above = self._above(link, sessions)
        return None if above is None or "follows" not in link else above == link["follows"]

    def after(self, link: Link, sessions: Sessions, is_stale: bool) -> "OnPage":
        """A stale turn is left out, so the replies that followed it are stale too."""
        if "writes" not in link:
            return self
        basis = link.get("follows") if (above := self._above(link, sessions)) is None else above
        digest = basis if is_stale or basis is None else extended(basis, link["adds"])
        return OnPage({**self.digests, link["writes"]: digest}, self.turns if is_stale else (self.turns, link["adds"]))

    def unknown(self, session: str | None, is_turn: bool, sessions: Sessions) -> "OnPage":
        """After a cell that has neither run nor a reply, and that changes this session or, for None, any."""
        names = [session] if session else [*self.digests, *(each.name for each in sessions)]
        return OnPage({**self.digests, **dict.fromkeys(names)}, (self.turns, None) if is_turn else self.turns)

    def without(self, session: str | None) -> "OnPage":
        """After this kernel has changed the session."""
        if session not in self.digests:
            return self
        return self._replace(digests={name: digest for name, digest in self.digests.items() if name != session})

    def _above(self, link: Link, sessions: Sessions) -> str | None:
        if not link["after_cells"] or link["reads"] in self.digests:
            return self.digests[link["reads"]] if link["after_cells"] else None
        if (state := next((state for each, state in sessions.items() if each.name == link["reads"]), None)) is None:
            return EMPTY
        if state.is_stale:
            return _STALE
        return None if state.conversation.pending else conversation_digest(state.conversation)

    def _may_have_turn(self, digest: str, sessions: Sessions) -> bool:
        rest = self.turns
        while rest:
            rest, last = rest
            if last in (digest, None):
                return True
        entries = (entry for state in sessions.values() if not state.is_stale for entry in state.conversation.entries)
        return any(entry.turn and (not entry.turn.done or entry_digest(entry) == digest) for entry in entries)
