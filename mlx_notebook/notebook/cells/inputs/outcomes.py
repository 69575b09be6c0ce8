"""The digest of a reply or a sweep, which is known only once it has ended."""

from weakref import WeakKeyDictionary

from mlx_notebook.api.sweep import Sweep, rows_of
from mlx_notebook.chat.log.inputs import Outcome
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import Reply, feed_of
from mlx_notebook.protocol.events import Finished

_outcomes: WeakKeyDictionary[Feed, Outcome] = WeakKeyDictionary()


def outcome_of(result: Reply | Sweep) -> Outcome:
    """It never waits."""
    feed = feed_of(result) if isinstance(result, Reply) else rows_of(result).all_graded
    if feed not in _outcomes:
        _outcomes[feed] = Outcome(
            feed, lambda: _said(feed) if isinstance(result, Reply) else rows_of(result).content_hash()
        )
    return _outcomes[feed]


def _said(feed: Feed) -> object:
    ending = (feed.ending.cause, feed.ending.scores) if isinstance(feed.ending, Finished) else None
    return "".join(feed.text), "".join(feed.thinking), [use for _, use in feed.tool_uses], ending
