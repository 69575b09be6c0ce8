"""Continuous batching for every loaded model. It has no thread: `step()` does one round on its caller's."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_notebook.engine.decoding.row import OUTGREW_SHORT_ROPE, Row
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.scheduling import prefill, reuse
from mlx_notebook.engine.scheduling.admission import MEMORY_REMEDY, Admission
from mlx_notebook.engine.scheduling.batch import Batch
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.engine.scheduling.scoring_pass import score_some
from mlx_notebook.engine.scheduling.state import SchedulerState
from mlx_notebook.filesystem.model_folders import is_named
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.backend import EngineSettings, Status
from mlx_notebook.protocol.errors import FaultError, as_chat_error
from mlx_notebook.protocol.events import Cancelled, Failed

# One step may spend this long on prompts: briefly while replies are streaming, and longer while none is.
SHARED_PREFILL_SECONDS, LONE_PREFILL_SECONDS = 0.5, 3.0
# MLX keeps freed buffers for reuse, and they pile up as caches change shape.
STEPS_BETWEEN_CLEARING_BUFFERS = 256
STEPS_BETWEEN_MEMORY_CHECKS = 16


class Scheduler(SchedulerState):
    def __init__(self, settings: EngineSettings, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(settings)
        self._admission = Admission(clock, self._finish_passes)
        self._clock = clock
        self._outdated: set[ModelFiles] = set()
        self._steps = 0

    def add(self, row: Row) -> None:
        self.lookahead.give_way(self.store)
        self.waiting.append(row)
        self.queue_needs_a_look = True

    def cancel(self, row: Row, note: str = "") -> None:
        """End a row at the next step. What it has computed is kept."""
        if row.ending is None or row.ending is OUTGREW_SHORT_ROPE:
            row.ending, self.queue_needs_a_look = Cancelled(note), True

    def step(self) -> bool:
        """Admit rows, spend a while on prompts, and decode each batch once. Returns False if nothing could run."""
        self._steps += 1
        self._retire()
        self._admission.admit(self)
        busy = bool(self.running or self.disk.read)
        self._prefill()
        self._join()
        for batch in self._surviving_batches():
            with self._failing_together(batch):
                batch.seat_newcomers()
                batch.decode(self.settings.drafts)
        self._retire()
        self._make_room()
        if self._steps % STEPS_BETWEEN_MEMORY_CHECKS == 0:
            self._stay_within_free_memory()
        if self._admission.fail_if_stalled(self.waiting, busy):
            self._retire()
        self._free_outdated()
        if self._steps % STEPS_BETWEEN_CLEARING_BUFFERS == 0:
            mx.clear_cache()
        return busy

    def compute_ahead(self) -> bool:
        """While no row is waiting or running: do a little for a follow-up. Returns False if there is nothing to do."""
        has_more = self.lookahead.step(self.models, self.store, self.budget)
        self.fit_store()
        return has_more

    def unload(self, name: str | None, note: str) -> None:
        """Cancel the rows of the model with this name, or of all models, and free it at once."""
        named = [files for files in self.models if is_named(files.spec, name)]
        for row in (*self.waiting, *self.running):
            if row.files in named:
                self.cancel(row, note)
        self._retire()
        for files in named:
            self.free(files)

    def unload_when_idle(self, files: ModelFiles) -> None:
        """Free a model whose files have changed, as soon as its rows have ended."""
        self._outdated.add(files)
        self._free_outdated()

    def status(self) -> Status:
        return Status(
            backend=device().name,
            models=tuple(model.runner.status for model in self.models.values()),
            running=len(self.running),
            waiting=len(self.waiting),
            cache_bytes=self.store.nbytes + self.reserved_bytes(),
            budget_bytes=self.budget,
            prompt_tokens=self._admission.prompt_tokens,
            cached_tokens=self._admission.cached_tokens,
            notice=" ".join([*sorted(self._admission.notices_given), self.disk.writer.problem]).strip(),
        )

    def _prefill(self) -> None:
        if self.prefilling:
            self._finish_passes()
        seconds = SHARED_PREFILL_SECONDS if self.batches else LONE_PREFILL_SECONDS
        spent = 0.0  # the share of those seconds that has been used
        while spent < 1 and (rows := [row for row in self.prefilling if not row.ending]):
            # The row with the least work goes first, but the oldest gets every fourth step so that it cannot starve.
            row = min(rows, key=lambda row: (row.background, prefill.tokens_to_goal(row)))
            row = rows[0] if self._steps % 4 == 0 else row
            model = self.models[row.files]
            chunk = model.chunk_size(seconds)
            if spent and spent + min(prefill.tokens_left(row), chunk) / chunk > 1:
                break
            spent += self._advance(row, prefill.group(row, rows, model, chunk), model, chunk) / chunk

    def _advance(self, row: Row, group: list[Row], model: LoadedModel, chunk: int) -> int:
        """Run one prefill pass, for the group if there is one and else for the row. Returns the tokens computed."""
        generated, scoring = row.generated, row.prepared.scoring if prefill.has_only_texts_left(row) else None
        try:
            if scoring:
                return score_some(row, scoring, self, chunk)
            most = self.disk.pass_size(row, model, chunk)
            count = prefill.advance_group(group, model) if group else prefill.advance(row, model, self.store, most)
        except Exception as error:
            doing = "Scoring the texts" if scoring else "Reading the prompt"
            for member in group or [row]:
                member.ending = Failed(as_chat_error(error, doing, MEMORY_REMEDY))
            return 0
        for member in group or [row]:
            self.disk.save(member, model)
            if member.decodes and (group or (row.generated > generated and not row.ending)):
                self.prefilling.remove(member)
                self.ready.append(member)
        return count

    def _join(self) -> None:
        """Put each ready row in a batch. A sweep's rows wait for the rest of their wave, to join all at once."""
        wave_is_open = any(row.background and row.decodes and not row.ending for row in self.prefilling)
        for row in [row for row in self.ready if not (row.background and wave_is_open)]:
            # A row may take more room in a batch than alone. If the budget cannot pay for that, it decodes apart.
            spare = self.budget - self.reserved_bytes() + self.row_bytes(row)
            fitting = (b for b in self.batches if b.suits(row) and b.reserved_bytes(row) - b.reserved_bytes() <= spare)
            batch = next(fitting, None)
            if batch is None:
                self.batches.append(batch := Batch(self.models[row.files], self._clock))
            self.ready.remove(row)
            batch.add(row)

    @contextmanager
    def _failing_together(self, batch: Batch) -> Iterator[None]:
        """Work on a batch. An error ends it, and any batch in flight, whose pass the error may have come from."""
        try:
            yield
        except Exception as error:
            self._fail([other for other in self.batches if other is batch or other.is_in_flight], error)
        else:
            if not batch.members:
                self.batches.remove(batch)

    def _finish_passes(self) -> None:
        """Wait for the batches in flight. This must come before any use of the device that is not a batch's own.

        MLX raises a GPU's error once, at whatever next uses the device. Anywhere else it would be blamed on the wrong
        work, and the batch would go on with a damaged cache.
        """
        if in_flight := [batch for batch in self.batches if batch.is_in_flight]:
            try:
                mx.synchronize()
            except Exception as error:
                self._fail(in_flight, error)
            for batch in in_flight:
                batch.is_in_flight = False

    def _fail(self, batches: list[Batch], error: Exception) -> None:
        """End all the rows of these batches and store nothing, since their caches may be damaged."""
        for batch in batches:
            self.batches.remove(batch)
            for row in batch.members:
                row.fail(error, "The model's forward pass", MEMORY_REMEDY)
                row.release()
                self._end(row)

    def _surviving_batches(self) -> Iterator[Batch]:
        """Each batch in turn, except those that fail during an earlier one's turn."""
        return (batch for batch in list(self.batches) if batch in self.batches)

    def _retire(self) -> None:
        """Take out every row that has an ending, store its cache, and tell its listener."""
        if not any(row.ending for row in (*(self.waiting if self.queue_needs_a_look else ()), *self.running)):
            return
        self._finish_passes()
        ended = []
        for batch in self._surviving_batches():
            if leaving := [row for row in batch.rows if row.ending]:
                with self._failing_together(batch):
                    batch.remove(leaving)
                    ended += leaving
        for rows in (self.waiting, self.prefilling, self.ready):
            ended += [row for row in rows if row.ending]
            rows[:] = [row for row in rows if not row.ending]
        self.fit_store()
        for row in ended:
            self._end(row)

    def _end(self, row: Row) -> None:
        self._store_and_release(row)
        if row.ending is OUTGREW_SHORT_ROPE:
            self.disk.forget_progress(row)
            row.ending, row.has_long_rope = None, True
            self.waiting.insert(0, row)
        else:
            row.emit(row.ending or Cancelled(""))

    def _store_and_release(self, row: Row) -> None:
        self.queue_needs_a_look = True
        if row.cache and not isinstance(row.ending, Failed):
            model = self.models[row.files]
            # A device reports an error only once, so after the store has met one the cache may hold anything.
            if reuse.publish(row, model, self.store):
                self.disk.save(row, model)
        row.release()

    def _make_room(self) -> None:
        """Shrink the store as replies grow. While they alone exceed the budget, pause the last row to have joined."""
        while (room := self.budget - self.reserved_bytes()) < 0 and self.batches and len(self.running) > 1:
            self._finish_passes()
            if self.batches:
                self._pause_last_row(self.batches[-1])
        self.store.resize(room)

    def _stay_within_free_memory(self) -> None:
        """The budget does not bind a lone reply, and other programs may have taken memory since it was set."""
        if not (growing := self.growing) or (shortfall := self.bytes_to_grow() - device().free_bytes()) <= 0:
            return
        self._finish_passes()
        if shortfall <= self.store.nbytes:
            self.store.resize(self.store.nbytes - shortfall)
        elif self.batches and len(self.running) > 1:
            self._pause_last_row(self.batches[-1])
        else:
            growing[0].ending = growing[0].ending or Failed(
                FaultError(
                    f"The reply was ended after {plural(growing[0].generated, 'token')}, as free memory was about to "
                    "run out. Set --max-tokens, close other programs, or use a smaller model."
                )
            )

    def _pause_last_row(self, batch: Batch) -> None:
        """Store what it has computed and send it back to wait. It resumes later."""
        row = batch.rows[-1]
        with self._failing_together(batch):
            row.settle()
            batch.remove([row])
            self.fit_store()
            self._store_and_release(row)
            self.waiting.insert(0, row)

    def _free_outdated(self) -> None:
        if self._outdated:
            for files in self._outdated - {row.files for row in (*self.waiting, *self.running)}:
                self._outdated.remove(files)
                self.free(files)
