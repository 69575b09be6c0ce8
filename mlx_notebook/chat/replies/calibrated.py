"""A calibrated reply: the likeliest text of `among`, once an offset has been taken from each text's score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.protocol.events import Finished, Notice
from mlx_notebook.protocol.scores import likeliest

Offsets = Mapping[str, float]


def hold_back(feed: Feed) -> Feed:
    """A feed for the back end to write to, which no user reads. Only its progress, or its loss, is passed on."""
    raw = Feed()

    def pass_on_progress() -> None:
        if progress := raw.progress:
            feed.push(progress)

    raw.watch(pass_on_progress)
    raw.when_done(lambda: feed.push(raw.wait()) if raw.lost else None)
    feed.when_done(raw.cancel)  # Cancelling the reply must stop its request too.
    return raw


def release(raw: Feed, feed: Feed, texts: Sequence[str], offsets: Offsets) -> None:
    """End `feed` with the calibrated answer, if `raw` has finished."""
    if not raw.finished:
        return
    own = raw.result
    ending = cast(Finished, own.ending)
    scores = tuple(score - offsets[text] for text, score in zip(texts, ending.scores, strict=True))
    chosen = likeliest(scores)
    # A back end reports the tokens of its own answer only, and they must not pass for those of another text.
    tokens = own.tokens if chosen == likeliest(ending.scores) else ()
    result = replace(own, ending=replace(ending, scores=scores), text=texts[chosen], tokens=tokens)
    *events, last = result.events(raw.cache_note, raw.lead, raw.cached_tokens)
    for event in (*events, Notice(raw.notice)):
        feed.push(event)
    feed.began_at, feed.first_token_at, feed.last_token_at = raw.began_at, raw.first_token_at, raw.last_token_at
    feed.push(last)
