"""Deciding which waiting rows start, and telling the others what they wait for."""

from collections.abc import Callable

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.kv.radix_tree import Match
from mlx_notebook.engine.kv.row_cache import RowCache
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.scheduling import reuse
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.engine.scheduling.state import SchedulerState
from mlx_notebook.formatting import plural, size
from mlx_notebook.protocol.errors import FaultError, as_fault
from mlx_notebook.protocol.events import Failed, Notice, Progress

STALL_SECONDS = 30.0
# For this long, chats that fit the budget may start ahead of a request that does not.
OVERTAKING_SECONDS = 30.0
# With nothing else to run, a step waits this long for the disk, and then returns so that commands are heard.
IDLE_READ_SECONDS = 0.05
MEMORY_REMEDY = "If memory ran out, lower cache_bytes or max_batch, or use a smaller model."


class Admission:
    def __init__(self, clock: Callable[[], float], finish_passes: Callable[[], None]) -> None:
        self.prompt_tokens = self.cached_tokens = 0  # totals over the rows that have started
        self.notices_given: set[str] = set()
        self._clock = clock
        self._finish_passes = finish_passes  # to be called before anything that may use the device
        self._stalled_since: float | None = None

    def admit(self, state: SchedulerState) -> None:
        """Move the rows that can start from `waiting` to `prefilling`, chats before sweeps' rows."""
        self._start_from_disk(state)
        if not (state.waiting and state.queue_needs_a_look):
            return
        # Rows that only decode make no room, so the next look can wait until one of them leaves.
        state.queue_needs_a_look = False
        limit, running = state.settings.max_batch, len(state.running) + bool(state.disk.read)
        # Sweeps leave one place free for a chat. Their rows enter in waves, since changing a batch may be costly.
        decoding = sum(row.background for batch in state.batches for row in batch.rows)
        background_limit = max(limit - 1, 1) if decoding <= limit // 4 else 0
        held_since = None  # when the first row that does not fit the budget began to wait for it
        for row in sorted(state.waiting, key=lambda row: row.background):
            if _is_reading(state, row):
                continue
            if row.leader and row.leader[0] in state.prefilling and row.leader[0].fed < row.leader[1]:
                row.report(Progress("queue", "another request that is reading the same prompt"))
            elif running >= (background_limit if row.background else limit):
                row.report(Progress("queue", f"a place in the batch (max_batch is {limit})"))
            elif held_since is not None and (row.background or self._clock() - held_since >= OVERTAKING_SECONDS):
                row.report(Progress("queue", "room in the cache"))
            elif not row.ending:
                try:
                    if not self._try_start(state, row, alone=running == 0):
                        row.held_since = self._clock() if row.held_since is None else row.held_since
                        held_since = row.held_since if held_since is None else held_since
                except Exception as error:
                    row.fail(error, "Starting the request", MEMORY_REMEDY)
                state.queue_needs_a_look |= bool(row.ending)
                running += row in state.prefilling or _is_reading(state, row)
        state.queue_needs_a_look |= bool(state.prefilling or state.ready or state.disk.read or not state.batches)

    def fail_if_stalled(self, waiting: list[Row], busy: bool) -> bool:
        """Fail the newest waiting row if nothing has been able to run for too long. Returns whether it did."""
        if busy or not waiting:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = self._clock()
        elif self._clock() - self._stalled_since >= STALL_SECONDS:
            self._stalled_since = self._clock()
            newest = waiting[-1]
            newest.ending = Failed(
                FaultError(
                    f"For {STALL_SECONDS:.0f} s there was no free memory for this prompt's "
                    f"{plural(len(newest.tokens), 'token')}. Close other programs, unload a model, or shorten it."
                )
            )
            return True
        return False

    def _try_start(self, state: SchedulerState, row: Row, alone: bool) -> bool:
        """Start a row unless it must wait. Returns False only if what it waits for is room in the budget."""
        if state.prefilling or row.files not in state.models:  # Only storing a leader and loading use the device.
            self._finish_passes()
        model, store = self._model_for(state, row), state.store
        if model is None:
            return True
        row.leader = None
        if reuse.follow_leader(row, model, store, state.prefilling):
            return True
        match, runner = reuse.look_up(row, model, store), model.runner
        # The budget already counts a prefix that another starting row holds, and memory already holds a stored one.
        counted = min(match.usable, _shared_with_the_latest(row, state.unbatched_rows(row.files)))
        to_reserve = state.row_bytes(row) - runner.uncopied_bytes(counted)
        needed = state.row_bytes(row) - runner.uncopied_bytes(match.usable)
        # A row that was paused must leave the others room to grow, or it would only be paused again.
        needed += state.bytes_to_grow() if row.started else 0
        # The stored prefix must fit too, or this row would evict what the rows behind it are about to share.
        if not alone and state.reserved_bytes() + to_reserve + match.nbytes > state.budget:
            row.report(Progress("queue", "room in the cache"))
            return False
        if (shortfall := needed - device().free_bytes()) > store.nbytes:
            row.report(Progress("queue", f"{size(needed)} of free memory"))
            state.queue_needs_a_look = True  # Another program may free some.
            return True
        if shortfall > 0:
            store.resize(store.nbytes - shortfall)
            match = reuse.look_up(row, model, store)
        if state.disk.request_read(row, model, match):
            row.report(Progress("queue", "the prompt's cache to be read from disk"))
        else:
            self._start(state, row, match)
        state.fit_store()
        return True

    def _start_from_disk(self, state: SchedulerState) -> None:
        """Start the row that was reading its prefix, if its read has ended. It has kept its place and its room."""
        if not (read := state.disk.read):
            return
        if read.row.ending:
            state.disk.drop_read()
            return
        if state.running and not read.reader.has_news:
            return
        self._finish_passes()
        if state.disk.collect(read, wait=0 if state.running else IDLE_READ_SECONDS):
            match = reuse.look_up(read.row, read.model, state.store)
            try:
                self._start(state, read.row, match, state.disk.finish_read(read, match))
            except Exception as error:
                read.row.fail(error, "Starting the request", MEMORY_REMEDY)

    def _start(self, state: SchedulerState, row: Row, match: Match, from_disk: RowCache | None = None) -> None:
        is_new = not row.started
        reuse.begin(row, state.models[row.files], state.store, match, from_disk)
        if is_new:
            self.prompt_tokens += len(row.tokens)
            self.cached_tokens += row.fed
        state.waiting.remove(row)
        state.prefilling.append(row)

    def _model_for(self, state: SchedulerState, row: Row) -> LoadedModel | None:
        """The row's model, loaded if need be. If loading fails, every row that waits for that model fails."""
        if model := state.models.get(row.files):
            return model
        name, wanting = row.files.spec.name, [other for other in state.waiting if other.files is row.files]
        for other in wanting:
            other.report(Progress("load", name))
        try:
            model = state.load(row.files)
        except Exception as error:
            failure = Failed(as_fault(error, f"Loading {name}", "Check that mlx-lm supports it."))
            for other in wanting:
                other.ending = other.ending or failure
            return None
        for notice in model.runner.notices:
            if notice not in self.notices_given:
                self.notices_given.add(notice)
                row.emit(Notice(notice))
        return model


def _shared_with_the_latest(row: Row, others: list[Row]) -> int:
    """How many of the row's first tokens the last of `others` has in its cache."""
    return min(common_prefix(row.key_sequence, others[-1].key_sequence), others[-1].fed) if others else 0


def _is_reading(state: SchedulerState, row: Row) -> bool:
    return state.disk.read is not None and state.disk.read.row is row
