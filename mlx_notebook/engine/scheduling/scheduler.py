"""Continuous batching for every loaded model. Synchronous: `step()` does one round, on its caller's thread."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.store import KVStore
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import Source
from mlx_notebook.engine.runners.mlx_lm import joint_prefill
from mlx_notebook.engine.runners.mlx_lm.runner import Model
from mlx_notebook.engine.scheduling import prefill
from mlx_notebook.engine.scheduling.batch import Batch
from mlx_notebook.formatting import plural, size
from mlx_notebook.protocol.backend import EngineSettings, Status
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.protocol.events import Cancelled, Failed, Notice, Progress

# How long one step may spend on prompts: briefly while replies stream, longer when none does.
SHARED_PREFILL_SECONDS, LONE_PREFILL_SECONDS = 0.5, 3.0
STALL_SECONDS = 30.0
# For this long, chats that fit the budget may start ahead of a request that does not.
OVERTAKING_SECONDS = 30.0
PASS_REMEDY = "If memory ran out, lower cache_bytes or max_batch, or use a smaller model."


class Scheduler:
    """A row goes waiting -> prefilling -> ready -> a batch, and can end anywhere on the way."""

    def __init__(self, settings: EngineSettings, clock: Callable[[], float] = time.monotonic) -> None:
        self.models: dict[Source, Model] = {}
        self.waiting: list[Row] = []
        self.prefilling: list[Row] = []
        self.ready: list[Row] = []
        self.batches: list[Batch] = []
        self.store = KVStore(0)
        self._clock = clock
        self._stalled_since: float | None = None
        self._steps = self._prompt_tokens = self._cached_tokens = 0
        self._notices_given: set[str] = set()
        self.configure(settings)

    def configure(self, settings: EngineSettings) -> None:
        self.settings = settings
        weights = sum(model.status.weight_bytes for model in self.models.values())
        self.budget = device().default_cache_bytes(weights) if settings.cache_bytes is None else settings.cache_bytes
        self._fit_store()

    @property
    def running(self) -> list[Row]:
        return [*self.prefilling, *self.ready, *(row for batch in self.batches for row in batch.members)]

    def add(self, row: Row) -> None:
        self.waiting.append(row)

    def cancel(self, row: Row, note: str = "") -> None:
        row.ending = row.ending or Cancelled(note)

    def step(self) -> bool:
        """Do one round. False when nothing could run."""
        self._steps += 1
        self._retire()
        self._admit()
        busy = bool(self.running)
        self._prefill()
        self._join()
        for batch in list(self.batches):
            with self._pass(batch):
                batch.merge()
                batch.decode(self.settings.drafts)
        self._retire()
        self._preempt()
        self._watch_for_stall(busy)
        if self._steps % 256 == 0:
            mx.clear_cache()
        return busy

    def unload(self, source: Source, note: str) -> None:
        for row in (*self.waiting, *self.running):
            if row.job.source is source:
                self.cancel(row, note)
        self._retire()
        self.models.pop(source, None)
        self.store.drop(source)
        self.configure(self.settings)

    def status(self) -> Status:
        return Status(
            backend=device().name,
            models=tuple(model.status for model in self.models.values()),
            running=len(self.running),
            waiting=len(self.waiting),
            cache_bytes=self.store.nbytes + self.reserved_bytes(),
            budget_bytes=self.budget,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            notice=" ".join(sorted(self._notices_given)),
        )

    def reserved_bytes(self) -> int:
        alone = (self._own_bytes(row) for row in (*self.prefilling, *self.ready))
        return sum(alone) + sum(batch.reserved_bytes() for batch in self.batches)

    def _own_bytes(self, row: Row) -> int:
        return self.models[row.job.source].cache_bytes(len(row.tokens))

    def _fit_store(self) -> None:
        self.store.resize(self.budget - self.reserved_bytes())

    def _admit(self) -> None:
        if not self.waiting:
            return
        limit, running = self.settings.max_batch, len(self.running)
        # Sweep rows leave a place for someone's chat. They enter in waves, as joining copies the batch.
        decoding = sum(row.background for batch in self.batches for row in batch.rows)
        background_limit = max(limit - 1, 1) if decoding <= limit // 4 else 0
        held_since = None  # of the first row that waits for the budget
        for row in sorted(self.waiting, key=lambda row: row.background):
            if row.leader and row.leader[0] in self.prefilling and row.leader[0].fed < row.leader[1]:
                row.report(Progress("queue", "another request that is reading the same prompt"))
            elif running >= (background_limit if row.background else limit):
                row.report(Progress("queue", f"a place in the batch (max_batch is {limit})"))
            elif held_since is not None and (row.background or self._clock() - held_since >= OVERTAKING_SECONDS):
                row.report(Progress("queue", "room in the cache"))
            elif not row.ending:
                try:
                    if not self._try_start(row, alone=running == 0):
                        row.held_since = self._clock() if row.held_since is None else row.held_since
                        held_since = row.held_since if held_since is None else held_since
                except Exception as error:
                    row.fail(error, "Starting the request", PASS_REMEDY)
                running += row in self.prefilling

    def _try_start(self, row: Row, alone: bool) -> bool:
        """Start a row if it need not wait. False if it waits for the budget."""
        model = self._model_for(row)
        if model is None:
            return True
        row.leader, source, prefix = None, row.job.source, row.tokens[:-1]
        if prefill.follow_leader(row, self.store.match(source, prefix).usable, self.prefilling, self.store):
            return True
        match, needed = self.store.match(source, prefix), self._own_bytes(row)
        # The prefix counts too, or rows would evict what the rows behind them are about to share.
        if not alone and self.reserved_bytes() + needed + match.nbytes > self.budget:
            row.report(Progress("queue", "room in the cache"))
            return False
        if (shortfall := needed - device().free_bytes()) > self.store.nbytes:
            row.report(Progress("queue", f"{size(needed)} of free memory"))
            return True
        if shortfall > 0:
            self.store.resize(self.store.nbytes - shortfall)
            match = self.store.match(source, prefix)
        if not row.started:
            self._prompt_tokens += len(row.tokens)
            self._cached_tokens += match.usable
        prefill.begin(row, model, self.store, match)
        self.waiting.remove(row)
        self.prefilling.append(row)
        self._fit_store()
        return True

    def _model_for(self, row: Row) -> Model | None:
        source = row.job.source
        if source not in self.models:
            wanting = [other for other in self.waiting if other.job.source is source]
            for other in wanting:
                other.report(Progress("load", source.spec.name))
            try:
                self.models[source] = Model(source)
            except Exception as error:
                for other in wanting:
                    other.fail(error, f"Loading {source.spec.name}", "Check that mlx-lm supports it.")
                return None
            self.configure(self.settings)
            for notice in {device().notice, self.models[source].notice} - {""} - self._notices_given:
                self._notices_given.add(notice)
                row.emit(Notice(notice))
        return self.models[source]

    def _prefill(self) -> None:
        seconds = SHARED_PREFILL_SECONDS if self.batches else LONE_PREFILL_SECONDS
        spent = 0.0  # as a share of the step's allowance
        while spent < 1 and (rows := [row for row in self.prefilling if not row.ending]):
            # Least work first, but the oldest gets every fourth step so that it cannot starve.
            row = min(rows, key=lambda row: (row.background, prefill.tokens_to_goal(row)))
            row = rows[0] if self._steps % 4 == 0 else row
            model = self.models[row.job.source]
            chunk = model.chunk_size(seconds)
            if spent and spent + min(len(row.tokens) - row.fed, chunk) / chunk > 1:
                break
            spent += self._advance(row, joint_prefill.group(row, rows, model, chunk), model, chunk) / chunk

    def _advance(self, row: Row, group: list[Row], model: Model, chunk: int) -> int:
        """One pass over prompts: a group's ends, or else one row's next chunk. Returns its size."""
        generated = row.generated
        try:
            count = joint_prefill.advance(group, model) if group else prefill.advance(row, model, self.store, chunk)
        except Exception as error:
            for member in group or [row]:
                member.ending = Failed(as_chat_error(error, "Reading the prompt", PASS_REMEDY))
            return 0
        if group or (row.generated > generated and not row.ending and not row.job.request.expected):
            for member in group or [row]:
                self.prefilling.remove(member)
                self.ready.append(member)
        return count

    def _join(self) -> None:
        wave_is_open = any(row.background and not row.ending for row in self.prefilling)
        for row in [row for row in self.ready if not (row.background and wave_is_open)]:
            # Padding takes room too: a row that cannot afford it decodes apart.
            spare = self.budget - self.reserved_bytes() + self._own_bytes(row)
            fitting = (b for b in self.batches if b.suits(row) and b.reserved_bytes(row) - b.reserved_bytes() <= spare)
            batch = next(fitting, None)
            if batch is None:
                self.batches.append(batch := Batch(self.models[row.job.source]))
            self.ready.remove(row)
            batch.add(row)

    @contextmanager
    def _pass(self, batch: Batch) -> Iterator[None]:
        """Work on a batch's shared cache. After a failure nothing in it can be trusted."""
        try:
            yield
        except Exception as error:
            self.batches.remove(batch)
            for row in batch.members:
                row.fail(error, "The model's forward pass", PASS_REMEDY)
                row.cache = None
                self._end(row)
        else:
            if not batch.members:
                self.batches.remove(batch)

    def _retire(self) -> None:
        ended = []
        for batch in list(self.batches):
            if leaving := [row for row in batch.rows if row.ending]:
                with self._pass(batch):
                    batch.remove(leaving)
                    ended += leaving
        for rows in (self.waiting, self.prefilling, self.ready):
            ended += [row for row in rows if row.ending]
            rows[:] = [row for row in rows if not row.ending]
        self._fit_store()
        for row in ended:
            self._end(row)

    def _end(self, row: Row) -> None:
        self._put_away(row)
        row.emit(row.ending or Cancelled(""))

    def _put_away(self, row: Row) -> None:
        if not isinstance(row.ending, Failed):
            prefill.publish(row, self.store)
        row.release()

    def _preempt(self) -> None:
        """Replies grow. Past the budget, the last to join goes back to wait, and resumes later."""
        while self.batches and len(self.running) > 1 and self.reserved_bytes() > self.budget:
            batch = self.batches[-1]
            row = batch.rows[-1]
            with self._pass(batch):
                row.settle()
                batch.remove([row])
                self._fit_store()
                self._put_away(row)
                self.waiting.insert(0, row)

    def _watch_for_stall(self, busy: bool) -> None:
        if busy or not self.waiting:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = self._clock()
        elif self._clock() - self._stalled_since >= STALL_SECONDS:
            self._stalled_since = self._clock()
            newest = self.waiting[-1]
            newest.ending = Failed(
                ChatError(
                    f"For {STALL_SECONDS:.0f} s there was no free memory for this prompt's "
                    f"{plural(len(newest.tokens), 'token')}. Close other programs, unload a model, or shorten it."
                )
            )
            self._retire()
