"""One row as JSON: its inputs, its request, its reply and its grades. A saved sweep and a run both hold this."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.options.declarations import SAVED
from mlx_notebook.chat.options.resolution import Resolved, checked, is_remote
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import Reply, options_of
from mlx_notebook.chat.replies.tool_use import ToolUse
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Finished
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import Options
from mlx_notebook.protocol.result import Json, Result, error_from_json, error_to_json
from mlx_notebook.sweeps.inputs.grid import Combination, Content
from mlx_notebook.sweeps.rows.outline import Outline
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.value_json import typed

_DEFAULT_OPTIONS = vars(Options())
_RARE_FLAGS = ("rejected", "grading_stopped", "has_nearest")  # These are written only where they are true.


class Sharing(Protocol):
    """How a file or a run holds once what its rows have in common. Each method gives what stands for its value."""

    def value(self, value: Any) -> Any: ...

    def message(self, message: Message) -> Any: ...

    def ids(self, ids: Sequence[int]) -> Any: ...


class Unsharing(Protocol):
    def value(self, stored: Any) -> Any: ...

    def message(self, stored: Any) -> Message: ...

    def ids(self, stored: Any) -> Sequence[int]: ...


def inputs_to_json(inputs: Combination) -> Json:
    """The user's values in it have yet to be encoded."""
    return {
        "inputs": inputs.row,
        # Most labels are the cell itself, and are not written twice.
        "labels": {key: label for key, label in inputs.labels.items() if label is not inputs.row[key]},
        "index": list(inputs.frame_index),
        "input_key": list(inputs.input_key),
        "variant_key": list(inputs.variant_key),
    }


def inputs_from_json(record: Json, outline: Outline, slot: int) -> Combination:
    shown = record["inputs"] | record["labels"]
    labels, index = {column: shown[column] for column in outline.columns}, tuple(record["index"])
    if len(index) != len(outline.levels):
        raise ValueError("its index has the wrong number of levels")
    return Combination(
        record["inputs"],
        labels,
        variant={column: labels[column] for column in outline.variant_columns},
        variant_key=tuple(map(int, record["variant_key"])),
        # Earlier releases numbered the repeats of an input after a dot.
        contents=tuple(Content(str(key).partition(".")[0]) for key in record["input_key"]),
        slot=slot,
        frame_index=index,
    )


def row_to_json(row: SweepRow, sharing: Sharing) -> Json:
    """All but its inputs. Its `value` has yet to be encoded."""
    reply, conversation, feed = row.reply, row.conversation, row.feed
    settings = conversation.settings({}) | row.asked_with
    options = {key: value for key, value in vars(options_of(reply)).items() if value != _DEFAULT_OPTIONS[key]}
    options.pop("seed", None)
    calls = [asdict(use) for _, use in feed.tool_uses]
    result, first = feed.result, feed.first_token_at
    seconds = [first - feed.began_at, feed.last_token_at - first - feed.seconds_between_steps]
    is_timed = feed.timed_deltas and not feed.has_stored_step
    return {
        "prompt": row.prompt,
        "value": row.value,
        "passed": row.passed,
        "reason": row.reason,
        "scores": row.scores,
        "error": row.error and error_to_json(row.error),
        **{flag: True for flag in _RARE_FLAGS if getattr(row, flag)},
        "session": reply.session,
        "turn": reply.turn,
        "seed": reply.seed,
        "settings": sharing.value({key: settings[key] for key in SAVED if settings.get(key) is not None}),
        "options": sharing.value(options),
        "messages": list(map(sharing.message, conversation.messages(None))),
        **({"examples": sharing.value(row.examples)} if row.examples else {}),
        **({"remote": True} if is_remote(settings) else {}),
        **({"tools": names} if (names := conversation.tool_names) else {}),
        **({"tool_calls": calls} if calls else {}),
        "result": result.to_json(sharing.ids),
        **({"source": feed.ending.source} if isinstance(feed.ending, Finished) else {}),
        "seconds": seconds if is_timed else [0, 0],
        **({"timed_deltas": feed.timed_deltas} if feed.is_remote else {}),
        "cached_tokens": feed.cached_tokens,
    }


def row_from_json(index: int, inputs: Combination, record: Json, outline: Outline, sharing: Unsharing) -> SweepRow:
    """For a damaged record it raises an exception of any kind."""
    record = dict.fromkeys(_RARE_FLAGS, False) | record
    settings = checked(sharing.value(record["settings"]), SAVED)
    options: Json = {
        key: tuple(each) if type(each) is list else each for key, each in sharing.value(record["options"]).items()
    }
    feed, error = _feed_from(record, sharing), record["error"] and error_from_json(record["error"])
    resolved = Resolved(Options(**options, seed=typed(record, "seed", int)), False, _SavedValue(record["value"], error))
    messages = tuple(map(sharing.message, record["messages"]))
    settings |= {"unloaded_tools": typed(record, "tools", list)} if "tools" in record else {}
    settings |= {"was_remote": True} if record.get("remote") else {}
    scores = typed(record, "scores", dict)
    row = SweepRow(
        index,
        inputs,
        Reply(feed, record["session"], typed(record, "turn", int), settings.get("model", ""), resolved),
        feed,
        question=next((message for message in reversed(messages) if message.role == "user"), None),
        conversation=Conversation.of(settings, (Entry(messages),)),
        examples=list(map(str, sharing.value(record["examples"]))) if "examples" in record else [],
        has_nearest=typed(record, "has_nearest", bool),
        passed=typed(record, "passed", bool | None),
        reason=typed(record, "reason", str | None),
        scores={name: typed(scores, name, int | float | None) for name in outline.score_names},
        value=record["value"],
        error=error,
        rejected=typed(record, "rejected", bool),
        grading_stopped=typed(record, "grading_stopped", bool),
    )
    row.end_validation()
    return row


def _feed_from(record: Json, sharing: Unsharing) -> Feed:
    result = Result.from_json(record["result"] | {"prompt_ids": sharing.ids(record["result"]["prompt_ids"])})
    feed, cached_tokens = Feed(is_remote=result.usage is not None), typed(record, "cached_tokens", int)
    feed.tokens += result.tokens  # This is far quicker than an event for each.
    whole = replace(result, tokens=()).coming_from(record.get("source", "generated"))
    for event in whole.events(cached_tokens=cached_tokens):
        feed.push(event)
    feed.timed_deltas = typed(record, "timed_deltas", int) if feed.is_remote else len(feed.tokens)
    # The clock is set so that the first token came at 0.
    to_first_token, after_it = map(float, record["seconds"])
    feed.began_at, feed.first_token_at, feed.last_token_at = -to_first_token, 0.0, after_it
    feed.has_stored_step = not (to_first_token or after_it)
    feed.tool_uses = [(0, ToolUse(**use)) for use in record.get("tool_calls", [])]
    return feed


@dataclass(frozen=True)
class _SavedValue:
    """Stands in for a pydantic model, which a file cannot hold, by repeating what it made of the reply."""

    value: Any
    error: ChatError | None

    def model_validate_json(self, text: str) -> Any:
        if self.value is None and self.error:
            raise type(self.error)(str(self.error))
        return self.value
