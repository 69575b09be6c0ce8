"""One request inside the engine: its tokens so far, and how the next one is chosen and reported."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_notebook.engine.decoding import verification
from mlx_notebook.engine.decoding.drafts import Drafter
from mlx_notebook.engine.decoding.sampling import Sampler, log_probabilities, to_numpy
from mlx_notebook.engine.loading.model_files import Job
from mlx_notebook.engine.runners.mlx_lm.layer_caches import Cache
from mlx_notebook.protocol.backend import Emit
from mlx_notebook.protocol.errors import RecordingError, as_chat_error
from mlx_notebook.protocol.events import Alternative, Delta, Ending, Failed, Finished, Progress, Token
from mlx_notebook.protocol.request import Cause, Expected


def fails_alone(method: Callable[..., None]) -> Callable[..., None]:
    """An error in a row's own work ends that row, and never reaches its neighbours."""

    @functools.wraps(method)
    def guarded(row: "Row", *args: Any) -> None:
        try:
            if not row.ending:
                method(row, *args)
        except Exception as error:
            row.fail(error, "Choosing the next token")

    return guarded


class Row:
    def __init__(self, job: Job, emit: Emit) -> None:
        self.job = job
        self.emit = emit
        self.tokens = list(job.prompt)
        self.fed = 0  # how many of the tokens its cache holds
        self.cache: Cache | None = None  # None while waiting, and while a batch holds it
        self.marks = set(job.branch_points)  # positions at which to store the cache
        self.leader: tuple[Row, int] | None = None  # a row that is computing its prefix, and how far
        self.held_since: float | None = None  # when it first had to wait for the budget
        self.started = False
        self.ending: Ending | None = None
        self.background = job.request.background
        self._sampler = Sampler(job.request.options, job.request.turn)
        self._drawn: tuple[mx.array, mx.array] | None = None  # a lazy token, and its logits
        self._progress: Progress | None = None
        self._margin = 0.0

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @functools.cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.job.prompt, self.job.request.draft)

    def next_input(self) -> mx.array:
        if not self._drawn:
            return mx.array(self.tokens[-1], mx.uint32)
        token = self._drawn[0]
        for end, stand_in in self.job.end_stand_ins.items():
            token = mx.where(token == end, stand_in, token)
        return token

    def report(self, progress: Progress) -> None:
        if progress != self._progress:
            self._progress = progress
            self.emit(progress)

    def fail(self, error: BaseException, doing: str, remedy: str = "Run it again.") -> None:
        self.ending = self.ending or Failed(as_chat_error(error, doing, remedy))

    @fails_alone
    def draw(self, logits: mx.array) -> None:
        """Start choosing the next token. `settle` waits for it."""
        logits = logits.astype(mx.float32)
        token = self._sampler.choose(self._restrict(logits), self.generated)
        mx.async_eval(token, logits)
        self._drawn = token, logits

    @fails_alone
    def settle(self) -> None:
        if self._drawn:
            (token, logits), self._drawn = self._drawn, None
            mx.eval(token)
            self._accept(int(token.item()), logits)

    @fails_alone
    def verify(self, logits: mx.array, expected: Expected) -> None:
        """Take the next recorded token, if the model would all but choose it."""
        logits = logits.astype(mx.float32)
        position = self.generated
        id = expected.token_ids[position]
        restricted = self._restrict(logits)
        preferred = int(self._sampler.choose(restricted, position).item())
        if preferred != id:
            margin = verification.margin(self._sampler, to_numpy(restricted), position, id)
            if margin > expected.tolerance:
                before = self.tokens[len(self.job.prompt) :]
                vocabulary = self.job.source.vocabulary
                raise verification.drift_error(vocabulary, before, id, preferred, margin, expected.tolerance)
            self._margin = max(self._margin, margin)
        self._accept(id, logits)
        if bool(self.ending) != (self.generated == len(expected.token_ids)):
            self.ending = None
            raise RecordingError(f"The recorded reply does not end where it should, at token {self.generated}.")

    def release(self) -> None:
        """Let go of everything MLX here, on the engine's thread: other threads may keep the row."""
        self.cache = self._drawn = self.leader = None

    def _restrict(self, logits: mx.array) -> mx.array:
        allowed = self.job.constraint.allowed(logits.size) if self.job.constraint else None
        return self._sampler.restrict(logits, self.tokens, allowed)

    def _accept(self, id: int, logits: mx.array) -> None:
        job, vocabulary = self.job, self.job.source.vocabulary
        logprob, likeliest = log_probabilities(to_numpy(logits), id)
        top = tuple(Alternative(other, vocabulary.label(other), value) for other, value in likeliest)
        self.tokens.append(job.end_stand_ins.get(id, id))
        own_text, thinking, text = job.transcript.add(id)
        if job.constraint:
            job.constraint.advance(id, job.transcript.reasoning)
        self.emit(Delta(text, thinking, Token(id, own_text, logprob, top)))
        if id in vocabulary.end_ids:
            self._finish("end")
        elif job.transcript.stops.stopped or self.generated == job.limit:
            self._finish(job.limit_cause)

    def _finish(self, cause: Cause) -> None:
        transcript, source = self.job.transcript, self.job.source
        thinking, text = transcript.flush()
        if thinking or text:
            self.emit(Delta(text, thinking))
        spacing = transcript.reasoning.spacing
        self.ending = Finished(
            "stop" if transcript.stops.stopped else cause,
            source.revision,
            tuple(spacing) if source.template.inlines_reasoning and any(spacing) else (),
            self._margin,
        )
