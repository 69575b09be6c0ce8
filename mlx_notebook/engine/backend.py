"""The engine as a Backend. Three threads: one prepares prompts, one owns MLX, one delivers events."""

import gc
import threading
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_thread import Library
from mlx_notebook.protocol.backend import Cancel, Capabilities, Emit, EngineSettings, Feature, Status
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.protocol.events import Cancelled, Ending, Event, Failed
from mlx_notebook.protocol.request import MAX_QUEUE, ModelSpec, Request
from mlx_notebook.serial_executor import SerialExecutor
from mlx_notebook.storage.model_folders import is_named

if TYPE_CHECKING:
    from mlx_notebook.engine.decoding.row import Row
    from mlx_notebook.engine.loading.model_files import Source
    from mlx_notebook.engine.scheduling.engine_thread import Worker
    from mlx_notebook.engine.scheduling.scheduler import Scheduler

GPU_MODEL = "mlx-community/Llama-3.2-3B-Instruct-4bit"
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(eq=False)
class _Ticket:
    request: Request
    listener: Emit
    row: "Row | None" = None


class Engine:
    capabilities = Capabilities(frozenset(Feature))

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._lock = threading.RLock()
        self._open: dict[_Ticket, None] = {}
        self._outdated: list[Source] = []
        self._library = Library(self._outdated.append)
        self._preparer, self._courier = SerialExecutor("prompts"), SerialExecutor("events")
        self._worker: Worker | None = None  # started with the first model: importing mlx_lm takes seconds
        self._closed = False

    @property
    def default_model(self) -> str:
        return CPU_MODEL if device().is_cpu else GPU_MODEL

    def submit(self, request: Request, emit: Emit) -> Cancel:
        ticket = _Ticket(request, emit)
        with self._lock:
            if self._closed:
                raise ChatError("The engine was closed. Send the request again.")
            # Sweeps limit their own rows.
            if not request.background and sum(not other.request.background for other in self._open) >= MAX_QUEUE:
                raise ChatError(f"{MAX_QUEUE} requests are already queued. Wait for some, or use a sweep.")
            trust = self._settings.trust_remote_code
            source = self._library.get(request.model, trust, lambda event: self._courier.post(emit, event))
            self._open[ticket] = None
        source.add_done_callback(lambda _: self._preparer.post(self._prepare, ticket, source))
        return lambda: self._cancel(ticket, "")

    def token_labels(self, model: ModelSpec, ids: list[int]) -> list[str]:
        source = self._library.get(model, self._settings.trust_remote_code, lambda _: None).result()
        return [source.vocabulary.label(id) for id in ids]

    def configure(self, settings: EngineSettings) -> None:
        with self._lock:
            self._settings, worker = settings, self._worker
        if worker:
            worker.call(lambda scheduler: scheduler.configure(settings))

    def status(self) -> Status:
        with self._lock:
            if self._worker is None:
                budget = self._settings.cache_bytes
                budget = device().default_cache_bytes() if budget is None else budget
                return Status(device().name, waiting=len(self._open), budget_bytes=budget)
            if self._open:
                status = self._worker.status  # as of the last step, which may be a long one
                return replace(status, waiting=max(len(self._open) - status.running, 0))
        self._worker.call(lambda _: None)
        return self._worker.status

    def unload(self, name: str | None) -> bool:
        """Cancel a model's requests and free it. False if it was not loaded."""
        note = "its model was unloaded"
        with self._lock:
            known = self._library.remove(name)
            for ticket in [ticket for ticket in self._open if is_named(ticket.request.model, name)]:
                self._cancel(ticket, note)

        def free(scheduler: "Scheduler") -> None:
            for source in [source for source in scheduler.models if is_named(source.spec, name)]:
                scheduler.unload(source, note)
            gc.collect()
            mx.clear_cache()

        if self._worker:
            self._worker.call(free)
        self._courier.drain()
        return known

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for ticket in list(self._open):
                self._cancel(ticket, "the engine was closed")
        self._library.close()
        self._preparer.close()
        if self._worker:
            self._worker.close()
        self._courier.close()

    def _prepare(self, ticket: _Ticket, source: "Future[Source]") -> None:
        if ticket not in self._open:
            return
        try:
            job = source.result().prepare(ticket.request)

            from mlx_notebook.engine.decoding.row import Row
            from mlx_notebook.engine.decoding.verification import check_prompt
            from mlx_notebook.engine.scheduling.engine_thread import Worker

            if ticket.request.expected:
                check_prompt(job.source.vocabulary, ticket.request.expected.prompt_ids, job.prompt)
            with self._lock:
                self._worker = self._worker or Worker(self._settings)
                if ticket in self._open:
                    row = ticket.row = Row(job, lambda event: self._emit(ticket, event))
                    self._worker.post(lambda scheduler: self._add(scheduler, row))
        except Exception as error:
            self._emit(ticket, Failed(as_chat_error(error, "Preparing the prompt")))

    def _add(self, scheduler: "Scheduler", row: "Row") -> None:
        scheduler.add(row)
        if self._outdated:
            in_use = {other.job.source for other in (*scheduler.waiting, *scheduler.running)}
            for source in [source for source in self._outdated if source not in in_use]:
                self._outdated.remove(source)
                scheduler.unload(source, "")

    def _cancel(self, ticket: _Ticket, note: str) -> None:
        with self._lock:
            if self._worker and (row := ticket.row):
                self._worker.post(lambda scheduler: scheduler.cancel(row))
            self._emit(ticket, Cancelled(note))

    def _emit(self, ticket: _Ticket, event: Event) -> None:
        with self._lock:
            if ticket in self._open:
                if isinstance(event, Ending):
                    del self._open[ticket]
                    ticket.row = None
                self._courier.post(ticket.listener, event)
