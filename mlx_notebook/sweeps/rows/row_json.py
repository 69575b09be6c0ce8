"""One row of a saved sweep: its inputs, its request, its reply and its grades."""

import json
import math
from array import array
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from mlx_notebook.chat.files.foreign_messages import read_foreign
from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.options.declarations import SAVED
from mlx_notebook.chat.options.resolution import Resolved, checked, is_remote
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import Reply, options_of
from mlx_notebook.chat.replies.tool_use import ToolUse
from mlx_notebook.chat.values.plain_data import fields_of
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Finished
from mlx_notebook.protocol.messages import Message, to_openai
from mlx_notebook.protocol.request import Options
from mlx_notebook.protocol.result import Json, Result, error_from_json, error_to_json
from mlx_notebook.sweeps.inputs.grid import Combination
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import Outline
from mlx_notebook.sweeps.rows.value_json import decode, encode

_DEFAULT_OPTIONS = vars(Options())
_RARE_FLAGS = ("rejected", "grading_stopped")  # These are written only where they are true.


class RowWriter:
    """Writes rows in order. What they have in common goes in `shared`, and they refer to it by number."""

    def __init__(self) -> None:
        self.shared: dict[str, int] = {}  # by JSON text
        self.lost_types: set[str] = set()  # of the cells that could be kept only as text
        self._last_prompt: list[int] = []

    def write(self, row: SweepRow) -> Json:
        inputs, reply, conversation = row.inputs, row.reply, row.conversation
        settings = conversation.settings({})
        if turn := row.turn:  # These may have come from defaults, which differ between machines.
            model = turn.model
            settings |= {"model": model.name, "revision": model.revision, "adapter_path": model.adapter_path}
            settings |= {"system": turn.system or "", "base_url": model.base_url}
        options = {key: value for key, value in vars(options_of(reply)).items() if value != _DEFAULT_OPTIONS[key]}
        options.pop("seed", None)
        # Most labels are the cell itself, and are not written twice.
        labels = {key: label for key, label in inputs.labels.items() if label is not inputs.row[key]}
        calls = [fields_of(use, hidden=False) for _, use in row.feed.tool_uses]
        record = {
            "inputs": inputs.row,
            "labels": labels,
            "index": list(inputs.frame_index),
            "input_key": list(inputs.input_key),
            "variant_key": list(inputs.variant_key),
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
            "settings": self._share({key: settings[key] for key in SAVED if settings.get(key) is not None}),
            "options": self._share(options),
            "messages": [self._share(to_openai(message)) for message in conversation.messages(None)],
            **({"remote": True} if is_remote(settings) else {}),
            **({"tools": names} if (names := conversation.tool_names) else {}),
            **({"tool_calls": calls} if calls else {}),
        }
        return encode(record | self._feed_json(row.feed), self.lost_types)

    def _share(self, value: Any) -> int:
        return self.shared.setdefault(dumps(encode(value, self.lost_types)), len(self.shared))

    def _feed_json(self, feed: Feed) -> Json:
        result = feed.result.to_json()
        ids, first = result["prompt_ids"], feed.first_token_at
        same = len(commonprefix([ids, self._last_prompt]))
        self._last_prompt = ids
        seconds = [first - feed.began_at, feed.last_token_at - first - feed.seconds_between_steps]
        return {
            "result": result | {"prompt_ids": {"as_row_above": same, "then": ids[same:]}},
            **({"source": feed.ending.source} if isinstance(feed.ending, Finished) else {}),
            "seconds": seconds if feed.timed_deltas else [0, 0],
            **({"timed_deltas": feed.timed_deltas} if feed.is_remote else {}),
            "cached_tokens": feed.cached_tokens,
        }


class RowReader:
    """Reads rows in order. For a damaged one it raises an exception of any kind."""

    def __init__(self, outline: Outline, variant_columns: list[Any], has_own_index: bool, shared: list[Any]) -> None:
        self._outline, self._variant_columns, self._has_own_index = outline, variant_columns, has_own_index
        self._shared = dict(enumerate(decode(shared)))
        self._messages: dict[int, Message] = {}
        self._last_prompt = array("I")

    def read(self, index: int, record: Json) -> SweepRow:
        record = dict.fromkeys(_RARE_FLAGS, False) | record
        settings = checked(self._shared[record["settings"]], SAVED)
        options = replace(Options(**self._shared[record["options"]]), seed=typed(record, "seed", int))
        feed, error = self._feed(record), record["error"] and error_from_json(record["error"])
        resolved = Resolved(options, False, _SavedValue(record["value"], error))
        messages = tuple(map(self._message, record["messages"]))
        settings |= {"unloaded_tools": typed(record, "tools", list)} if "tools" in record else {}
        settings |= {"was_remote": True} if record.get("remote") else {}
        scores = typed(record, "scores", dict)
        return SweepRow(
            index,
            self._inputs(record),
            Reply(feed, record["session"], typed(record, "turn", int), settings.get("model", ""), resolved),
            feed,
            turn=None,
            prompt=typed(record, "prompt", str),
            conversation=Conversation.of(settings, (Entry(messages),)),
            passed=typed(record, "passed", bool | None),
            reason=typed(record, "reason", str | None),
            scores={name: typed(scores, name, int | float | None) for name in self._outline.score_names},
            value=record["value"],
            error=error,
            rejected=typed(record, "rejected", bool),
            grading_stopped=typed(record, "grading_stopped", bool),
        )

    def _message(self, number: int) -> Message:
        """Each is read once, since an image that many rows share is slow to decode."""
        if number not in self._messages:
            self._messages[number] = read_foreign(self._shared[number], notify=lambda _: None)
        return self._messages[number]

    def _inputs(self, record: Json) -> Combination:
        shown = record["inputs"] | record["labels"]
        labels, index = {column: shown[column] for column in self._outline.columns}, tuple(record["index"])
        if len(index) != len(self._outline.levels):
            raise ValueError("its index has the wrong number of levels")
        return Combination(
            record["inputs"],
            labels,
            variant={column: labels[column] for column in self._variant_columns},
            variant_key=tuple(map(int, record["variant_key"])),
            index=index if self._has_own_index else (),
            input_key=tuple(map(str, record["input_key"])),
            frame_index=index,
        )

    def _feed(self, record: Json) -> Feed:
        ids = record["result"]["prompt_ids"]
        self._last_prompt = self._last_prompt[: ids["as_row_above"]] + array("I", ids["then"])
        result = Result.from_json(record["result"] | {"prompt_ids": self._last_prompt})
        feed, cached_tokens = Feed(is_remote=result.usage is not None), typed(record, "cached_tokens", int)
        for event in result.coming_from(record.get("source", "generated")).events(cached_tokens=cached_tokens):
            feed.push(event)
        feed.timed_deltas = typed(record, "timed_deltas", int) if feed.is_remote else len(feed.tokens)
        # The clock is set so that the first token came at 0.
        to_first_token, after_it = map(float, record["seconds"])
        feed.began_at, feed.first_token_at, feed.last_token_at = -to_first_token, 0.0, after_it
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


def dumps(value: Any) -> str:
    """JSON on one line. Half of a surrogate pair, which UTF-8 cannot hold, is written as its escape."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def typed(record: Json, key: str, kind: Any) -> Any:
    """The value under `key`. Raises ValueError unless it is of that type, and finite if it is a float."""
    if not isinstance(value := record[key], kind) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f'"{key}" cannot be {value!r:.40}')
    return value
