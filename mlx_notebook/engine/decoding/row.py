"""One request inside the engine: its tokens so far, and how the next one is chosen and reported."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.decoding import verification
from mlx_notebook.engine.decoding.call_constraint import CallConstraint
from mlx_notebook.engine.decoding.drafts import Drafter
from mlx_notebook.engine.decoding.log_probabilities import Choice, DeviceChoices, check_finite, host_choice
from mlx_notebook.engine.decoding.logits import Logits
from mlx_notebook.engine.decoding.prepared_request import PreparedRequest
from mlx_notebook.engine.decoding.sampling import Sampler, choose_on_device
from mlx_notebook.engine.decoding.scoring import Scoring
from mlx_notebook.engine.kv.row_cache import RowCache
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.text.candidates import Candidate
from mlx_notebook.protocol.backend import Emit
from mlx_notebook.protocol.errors import RecordingError, as_chat_error
from mlx_notebook.protocol.events import (
    Alternative,
    Called,
    Cancelled,
    Delta,
    Ending,
    Failed,
    Finished,
    Notice,
    Progress,
    Token,
)
from mlx_notebook.protocol.loop_cut import LoopCut
from mlx_notebook.protocol.request import Cause, Expected
from mlx_notebook.protocol.scores import Scores

CALL_CUT_SHORT = Notice("The reply was cut short within a tool call, so no call was run.")
# No listener hears of this ending. It takes a row out of its pass, and the scheduler then starts the row again.
OUTGREW_SHORT_ROPE = Cancelled("its keys must be computed again")
LONG_ROPE_KEYS = 2**32  # This is added to the key of each token, to keep apart the KV of longrope's two frequencies.


def fails_alone(method: Callable[..., None]) -> Callable[..., None]:
    """Make an error in a row's method end that row and spare its batch. A row that has ended skips the method."""

    @functools.wraps(method)
    def guarded(row: "Row", *args: Any) -> None:
        try:
            if not row.ending:
                method(row, *args)
        except Exception as error:
            row.fail(error, "Choosing the next token")

    return guarded


class Row:
    """Once it has been added to the scheduler, only the engine's thread may use it."""

    def __init__(self, files: ModelFiles, prepared: PreparedRequest, emit: Emit) -> None:
        self.files = files
        self.prepared = prepared
        self.request = prepared.request
        self.background = prepared.request.background
        self.emit = emit
        self.tokens = list(prepared.prompt)  # the prompt, and then the reply so far
        self.cache: RowCache | None = None  # None while the row is waiting
        self.marks = set(prepared.branch_points)  # positions at which its cache should be stored during prefill
        self.leader: tuple[Row, int] | None = None  # a row that is computing its prefix, and that prefix's length
        self.held_since: float | None = None  # when it first had to wait for room in the budget
        self.has_long_rope = self._needs_long_rope
        self.started = False
        self.ending: Ending | None = None
        self._sampler = Sampler(self.request.options, self.request.turn)
        self._loop = LoopCut(self.request)
        self._drawn_id: mx.array | None = None  # the token that the device is choosing
        self._drawn_in: tuple[DeviceChoices, int] | None = None  # where that choice will be read
        self._progress: Progress | None = None
        self._margin = 0.0  # the largest margin of any token that was verified

    @property
    def key_sequence(self) -> list[int]:
        """One key for each token. Rows of the same weights may share KV exactly as far as their keys agree.

        The store, the wait for another row's prefix and a batch's shared prefix all compare this and not `tokens`.
        A text token's id says all that there is to say about it, so it is its own key. Every image has the same
        tokens, so theirs stand for its pixels.
        """
        if self.has_long_rope:
            return [id + LONG_ROPE_KEYS for id in self.tokens]
        if not self.prepared.images:
            return self.tokens
        keys = list(self.tokens)
        for placed in self.prepared.images:
            key = placed.key
            for at in placed.positions:
                keys[at] = key
        return keys

    @property
    def _needs_long_rope(self) -> bool:
        """Past its original context, Phi's longrope turns every position at other frequencies, the first ones too."""
        most, scoring = self.files.meaning.short_rope_tokens, self.prepared.scoring
        return most is not None and len(self.tokens) + (scoring.longest - 1 if scoring else 0) > most

    def can_share_a_pass(self, other: "Row") -> bool:
        return self.files is other.files and self.has_long_rope == other.has_long_rope

    @property
    def has_image_to_read(self) -> bool:
        return self.has_image_after(self.fed)

    def has_image_after(self, count: int) -> bool:
        """Whether any image's token comes after the row's first `count` tokens."""
        return any(placed.positions[-1] >= count for placed in self.prepared.images)

    def pass_end(self, end: int) -> int:
        """The first place, from `end` on, at which a pass may end. Tokens that all see each other go in one."""
        is_whole = self.files.sight and self.files.sight.family.sees_whole_image
        begun = (placed for placed in self.prepared.images if is_whole and placed.positions[0] < end)
        return max([end, *(placed.positions[-1] + 1 for placed in begun)])

    @property
    def fed(self) -> int:
        """How many of its tokens its cache holds."""
        return self.cache.length if self.cache else 0

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.fed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prepared.prompt)

    @property
    def decodes(self) -> bool:
        """Whether it will join a batch. A row that is verified or scored knows its tokens, and ends in prefill."""
        return not (self.request.expected or self.prepared.scoring)

    @functools.cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.prepared.prompt, self.request.draft)

    def pending_input(self) -> mx.array | None:
        """The token for the next decode pass, as a scalar array, if the device may still be choosing it."""
        if (token := self._drawn_id) is None:
            return None
        for end, stand_in in self.prepared.end_stand_ins.items():
            token = mx.where(token == end, stand_in, token)
        return token

    def report(self, progress: Progress) -> None:
        """Tell the listener, unless this is what it was last told."""
        if progress != self._progress:
            self._progress = progress
            self.emit(progress)

    def fail(self, error: BaseException, doing: str, remedy: str = "Run it again.") -> None:
        self.ending = self.ending or Failed(as_chat_error(error, doing, remedy))

    @staticmethod
    def draw(rows: Sequence["Row"], logits: Sequence[Logits]) -> None:
        """Choose each row's next token from its vector of logits.

        From host logits, the tokens are reported at once. The device's are only queued, all together, until `settle`.
        """
        queued: list[tuple[Row, mx.array, mx.array]] = []
        for row, vector in zip(rows, logits, strict=True):
            row._draw(vector, queued)
        if queued:
            drawing, vectors, restricted = map(list, zip(*queued, strict=True))
            samplers, positions = [row._sampler for row in drawing], [row.generated for row in drawing]
            ids = choose_on_device(samplers, mx.stack(restricted), positions)
            choices = DeviceChoices(mx.stack(vectors), ids)
            for index, row in enumerate(drawing):
                row._drawn_id, row._drawn_in = ids[index], (choices, index)

    def settle(self) -> None:
        """Wait for the token that the device is choosing, if there is one, and report it.

        An error from the device is raised, since it concerns every row of the pass and not this one alone.
        """
        if self._drawn_in:
            (choices, index), self._drawn_in, self._drawn_id = self._drawn_in, None, None
            self._accept(choices.read()[index])

    @fails_alone
    def verify(self, logits: np.ndarray, expected: Expected) -> None:
        """Take the next recorded token. The row fails if the model prefers another by more than the tolerance."""
        position = self.generated
        id = expected.token_ids[position]
        check_finite(float(logits.max()))
        restricted = cast(np.ndarray, self._restrict(logits, id if id < logits.size else None, expected.tolerance))
        preferred = self._sampler.choose(restricted, position)
        if preferred != id:
            margin = verification.margin(self._sampler, restricted, position, id)
            if margin > expected.tolerance:
                before = self.tokens[len(self.prepared.prompt) :]
                vocabulary = self.files.vocabulary
                raise verification.drift_error(vocabulary, before, id, preferred, margin, expected.tolerance)
            self._margin = max(self._margin, margin)
        self._accept(host_choice(logits, id))
        is_last = self.generated == len(expected.token_ids)
        if not isinstance(self.ending, Failed) and isinstance(self.ending, Finished) != is_last:
            self.ending = None
            raise RecordingError(f"The recorded reply does not end where it should, at token {self.generated}.")

    def score(self, scoring: Scoring, logits: Sequence[Logits]) -> None:
        """Take the logits of its next texts. After the last of them, report the likeliest as the reply."""
        scoring.take(logits)
        if scoring.waiting:
            self.report(Progress("score", done=scoring.count - len(scoring.waiting), total=scoring.count))
            return
        if expected := self.request.expected:
            self._margin = verification.check_scores(self.request.options.among, scoring.scores, expected)
        answer, choices = cast(tuple[Candidate, list[Choice]], scoring.answer)
        if expected and tuple(answer.ids) != expected.token_ids:
            raise RecordingError("The recorded reply's tokens are not those of the text with the highest score.")
        for piece, choice in zip(answer.pieces, choices, strict=True):
            self.emit(Delta(piece, token=self._token(choice, piece)))
        self._finish("end", tuple(scoring.scores))

    def release(self) -> None:
        """Drop its MLX arrays now. They must be freed on the engine's thread, and another thread may keep the row."""
        self.cache = self._drawn_id = self._drawn_in = self.leader = None

    @fails_alone
    def _draw(self, logits: Logits, queued: list[tuple["Row", Logits, Logits]]) -> None:
        restricted = self._restrict(logits)
        if isinstance(logits, np.ndarray):
            self._accept(host_choice(logits, self._sampler.choose(cast(np.ndarray, restricted), self.generated)))
        else:
            queued.append((self, logits, restricted))

    def _restrict(self, logits: Logits, recorded: int | None = None, tolerance: float = 0.0) -> Logits:
        if isinstance(constraint := self.prepared.constraint, CallConstraint):
            allowed = constraint.allowed(logits, recorded, tolerance)
        else:
            allowed = constraint.allowed(logits.size) if constraint else None
        return self._sampler.restrict(logits, self.tokens, allowed, self.generated)

    @fails_alone
    def _accept(self, choice: Choice) -> None:
        id, prepared, vocabulary = choice.id, self.prepared, self.files.vocabulary
        own_text, thinking, text = prepared.detokenizer.add(id)
        token = self._token(choice, own_text)
        self.tokens.append(prepared.end_stand_ins.get(id, id))
        if prepared.constraint:
            prepared.constraint.advance(id, prepared.detokenizer.reasoning)
        thinking, text = self._loop.feed(thinking), self._loop.feed(text)
        if (calls := prepared.detokenizer.calls) and calls.call_text is not None:
            self._loop.feed(own_text)
        self.emit(Delta(text, thinking, token))
        if self._loop.has_cut:
            self._finish("loop")
        elif id in vocabulary.end_ids or (calls and calls.has_ended):
            self._finish("end")
        elif prepared.detokenizer.stops.stopped or self.generated == prepared.limit:
            self._finish(prepared.limit_cause)
        elif self._needs_long_rope and not self.has_long_rope:
            self.ending = OUTGREW_SHORT_ROPE

    def _token(self, choice: Choice, text: str) -> Token:
        logprob, likeliest = choice.log_probabilities()
        top = tuple(Alternative(other, self.files.vocabulary.label(other), value) for other, value in likeliest)
        return Token(choice.id, text, logprob, top)

    def _finish(self, cause: Cause, scores: Scores = ()) -> None:
        detokenizer, files = self.prepared.detokenizer, self.files
        thinking, text = detokenizer.flush()
        if (thinking or text) and cause != "loop":
            self.emit(Delta(text, thinking))
        if (splitter := detokenizer.calls) and splitter.call_text is not None and not detokenizer.stops.stopped:
            earlier = sum(len(message.calls) for message in self.request.messages)
            self.emit(Called(splitter.calls(self.request.tools, earlier + 1)) if cause == "end" else CALL_CUT_SHORT)
        spacing = detokenizer.reasoning.spacing
        self.ending = Finished(
            "stop" if detokenizer.stops.stopped and cause != "loop" else cause,
            files.revision,
            tuple(spacing) if files.template.inlines_reasoning and any(spacing) else (),
            self._margin,
            scores=scores,
            dropped_messages=self.prepared.dropped_messages,
        )
