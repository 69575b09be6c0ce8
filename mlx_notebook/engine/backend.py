"""The engine as a Backend: it passes each request to its model's thread, and then to the engine's.

Callers' threads import this module, so it must not import mlx_lm, transformers or NumPy, which are slow to load.
"""

import functools
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.identity import identify
from mlx_notebook.engine.loading.model_thread import ModelThread
from mlx_notebook.filesystem.model_folders import is_named, local_folder, signature
from mlx_notebook.interrupts import StateLock
from mlx_notebook.protocol.backend import Cancel, Capabilities, Emit, EngineSettings, Feature, ModelIdentity, Status
from mlx_notebook.protocol.errors import ChatError, FaultError, as_chat_error
from mlx_notebook.protocol.events import Called, Cancelled, Delta, Ending, Event, Failed, Finished, Progress
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import MAX_QUEUE, ModelSpec, Request
from mlx_notebook.protocol.result import Result
from mlx_notebook.worker import Worker

if TYPE_CHECKING:
    from mlx_notebook.engine.decoding.row import Row
    from mlx_notebook.engine.scheduling.engine_thread import EngineThread

GPU_MODEL = "mlx-community/Llama-3.2-3B-Instruct-4bit"
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CLOSED = "The engine was closed. Send the request again."
CLOSE_SECONDS = 10  # how long closing waits for a model's thread, which may be hashing its files
FOLLOW_UPS_PREPARED = 4  # for at most this many of the latest replies


@dataclass(eq=False)
class _OpenRequest:
    """A request that has not yet been given its ending."""

    request: Request
    listener: Emit
    model: ModelThread
    row: "Row | None" = None
    said: list[Delta | Called] = field(default_factory=list)  # kept only if it may be followed up

    @property
    def may_be_followed_up(self) -> bool:
        return self.request.options.task == "chat" and not (self.request.background or self.request.expected)


class Engine:
    capabilities = Capabilities(frozenset(Feature))

    def __init__(self, settings: EngineSettings) -> None:
        # The lock guards every field below. No listener is called, and no thread is waited for, while it is held.
        self._lock = StateLock()
        self._settings = settings
        self._open: dict[_OpenRequest, None] = {}  # a set that keeps its order
        self._models: dict[Hashable, ModelThread] = {}
        self._workers: list[Worker] = []  # of all models, including unloaded ones that have yet to end
        self._engine_thread: EngineThread | None = None  # started with the first prepared request
        self._events = Worker("events")  # calls the listeners, so that a slow one never delays a pass
        self._answered: deque[tuple[ModelThread, Request, Message]] = deque(maxlen=FOLLOW_UPS_PREPARED)
        self._closed = False

    @property
    def default_model(self) -> str:
        return CPU_MODEL if device().is_cpu else GPU_MODEL

    def submit(self, request: Request, emit: Emit) -> Cancel:
        with self._lock:
            # Sweeps are exempt, because each limits how many of its own rows are open.
            if not request.background and sum(not other.request.background for other in self._open) >= MAX_QUEUE:
                raise FaultError(f"{MAX_QUEUE} requests are already queued. Wait for some, or use a sweep.")
            model = self._model_thread(request.model)
            opened = _OpenRequest(request, emit, model)
            self._open[opened] = None
            if not model.files.done():
                self._emit(opened, model.progress)
            model.post(lambda: self._prepare(opened))
        return lambda: self._cancel(opened, "")

    def token_labels(self, model: ModelSpec, ids: list[int]) -> list[str]:
        with self._lock:
            thread = self._model_thread(model)
        return list(map(thread.wait_for_files().vocabulary.label, ids))

    def identify(self, model: ModelSpec) -> ModelIdentity | None:
        with self._lock:
            name = self._load_kernels()
        return identify(model, name)

    def configure(self, settings: EngineSettings) -> None:
        with self._lock:
            self._settings, thread = settings, self._engine_thread
        if thread:
            thread.call(lambda scheduler: scheduler.configure(settings))

    def status(self) -> Status:
        from mlx_notebook.engine.kv.disk.folder import chosen_folder

        status = self._status_in_memory()
        if folder := chosen_folder(self._settings.disk_cache_bytes):
            used, path = folder.used_bytes(), str(folder.path)
            return replace(status, disk_cache_bytes=used, disk_budget_bytes=folder.limit, disk_folder=path)
        return status

    def _status_in_memory(self) -> Status:
        with self._lock:
            name, thread, open_count = self._load_kernels(), self._engine_thread, len(self._open)
            budget = self._settings.cache_bytes
        if thread is None:
            budget = device().default_cache_bytes() if budget is None else budget
            return Status(name, waiting=open_count, budget_bytes=budget)
        # A step may be long, so a busy engine is described as of its last one. An idle one first finishes clearing up.
        if not open_count:
            thread.call(lambda _: None)
        status = thread.status
        return replace(status, backend=name, waiting=max(open_count - status.running, 0))

    def unload(self, name: str | None) -> bool:
        was_loaded = self._drop_models(name)
        # This is a step of its own, so that no variable still refers to the models. Only the engine's thread may
        # collect garbage that holds MLX arrays.
        if thread := self._engine_thread:
            thread.call(lambda _: device().give_back_memory())
        self._events.drain()
        return was_loaded

    def forget(self) -> int:
        from mlx_notebook.engine.kv.disk.folder import forget

        if thread := self._engine_thread:
            thread.call(lambda scheduler: scheduler.disk.writer.flush())
        try:
            return forget()
        except OSError as error:
            raise ChatError(f"Cannot delete {error.filename}: {error.strerror}. Delete its folder yourself.") from None

    def _drop_models(self, name: str | None) -> bool:
        """Stop the named models and cancel their requests. Returns whether there were any such models."""
        note = "its model was unloaded"
        with self._lock:
            keys = [key for key, model in self._models.items() if is_named(model.spec, name)]
            named = [self._models.pop(key) for key in keys]
            for model in named:
                model.stop()
            self._answered.clear()
            for opened in [opened for opened in self._open if is_named(opened.request.model, name)]:
                self._cancel(opened, note)
            thread = self._engine_thread
        if thread:
            thread.post(lambda scheduler: scheduler.unload(name, note))
        for model in named:
            model.wait_for_end()
        return bool(named)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for opened in list(self._open):
                self._cancel(opened, "the engine was closed")
            for model in self._models.values():
                model.stop()
        for worker in self._workers:
            worker.finish(CLOSE_SECONDS)
        if self._engine_thread:
            self._engine_thread.close()
        self._events.finish()

    def _model_thread(self, spec: ModelSpec) -> ModelThread:
        """The model's thread, or a new one if its last load failed or its files have changed. Needs the lock."""
        if self._closed:
            raise FaultError(CLOSED)
        key = local_folder(spec.name) or spec.name, spec.revision, local_folder(spec.adapter_path) or spec.adapter_path
        old, files = self._models.get(key), signature(spec)
        if old and not old.stopping:
            if old.signature == files:
                return old
            # This is posted behind the old files' last prompts, so that their requests still finish.
            old.post(lambda: self._free_when_idle(old))
            old.stop()
        trust = self._settings.trust_remote_code
        model = self._models[key] = ModelThread(
            spec, files, trust, self._report_loading, self._stop_failed, self._stop_if_unwanted
        )
        self._workers = [*(worker for worker in self._workers if worker.is_running), model.worker]
        return model

    def _report_loading(self, model: ModelThread, progress: Progress) -> None:
        with self._lock:
            if self._closed:
                raise FaultError(CLOSED)
            for opened in self._open:
                if opened.model is model:
                    self._emit(opened, progress)

    def _stop_failed(self, model: ModelThread) -> None:
        # Holding the lock means that no request can be posted to the thread after it was told to stop.
        with self._lock:
            model.stop()

    def _stop_if_unwanted(self, model: ModelThread) -> bool:
        with self._lock:
            if is_unwanted := not any(opened.model is model for opened in self._open):
                model.stop()
            return is_unwanted

    def _free_when_idle(self, model: ModelThread) -> None:
        with self._lock:
            if self._engine_thread and not model.files.exception():
                self._engine_thread.post(lambda scheduler: scheduler.unload_when_idle(model.files.result()))

    def _prepare(self, opened: _OpenRequest) -> None:
        """On the model's thread: tokenize a request, and hand it to the scheduler unless it only asks for a count."""
        if opened not in self._open:
            return
        try:
            files = opened.model.files.result()

            from mlx_notebook.engine.decoding.prepared_request import count, prepare
            from mlx_notebook.engine.decoding.row import Row
            from mlx_notebook.engine.scheduling.engine_thread import EngineThread

            if opened.request.options.task == "count":
                for event in count(files, opened.request):
                    self._emit(opened, event)
                return
            row = Row(files, prepare(files, opened.request), lambda event: self._emit(opened, event))
            with self._lock:
                if opened in self._open:
                    if self._engine_thread is None:
                        self._load_kernels()
                        self._engine_thread = EngineThread(self._settings, self._prepare_follow_ups)
                    opened.row = row
                    self._engine_thread.post(lambda scheduler: scheduler.add(row))
        except BaseException as error:
            # A panic in the tokenizer's Rust code is not an Exception, and would otherwise end the model's thread.
            self._emit(opened, Failed(as_chat_error(error, "Preparing the prompt")))

    def _prepare_follow_ups(self) -> None:
        with self._lock:
            while self._answered and not self._open:
                model, request, answer = self._answered.pop()
                if not model.stopping:
                    model.post(functools.partial(self._prepare_follow_up, model, request, answer))

    def _prepare_follow_up(self, model: ModelThread, request: Request, answer: Message) -> None:
        """On the model's thread. A follow-up that would be refused needs nothing computed."""
        from mlx_notebook.engine.decoding.prepared_request import prepare_follow_up
        from mlx_notebook.engine.decoding.row import Row

        if self._engine_thread and not model.stopping:
            with suppress(ChatError):
                files = model.files.result()
                row = Row(files, prepare_follow_up(files, request, answer), lambda event: None)
                self._engine_thread.post(lambda scheduler: scheduler.lookahead.rows.append(row))

    def _note_answer(self, opened: _OpenRequest, event: Event) -> None:
        if isinstance(event, Delta | Called):
            opened.said.append(event)
        # The results of a reply's calls are sent at once, so there is no pause to use.
        elif isinstance(event, Finished) and not (result := Result.from_events(opened.said, event)).calls:
            answer = Message.answer(result.text, result.thinking, event.spacing)
            self._answered.append((opened.model, opened.request, answer))

    def _load_kernels(self) -> str:
        """Load any native kernels if that is yet to be done, and name the device. It needs the lock."""
        from mlx_notebook.engine.runners.cpu.kernels import device_name

        return device_name()

    def _cancel(self, opened: _OpenRequest, note: str) -> None:
        with self._lock:
            if self._engine_thread and (row := opened.row):
                self._engine_thread.post(lambda scheduler: scheduler.cancel(row))
            self._emit(opened, Cancelled(note))

    def _emit(self, opened: _OpenRequest, event: Event) -> None:
        """Queue an event for the request's listener, unless the request has had its ending."""
        with self._lock:
            if opened in self._open:
                if opened.may_be_followed_up:
                    self._note_answer(opened, event)
                if isinstance(event, Ending):
                    del self._open[opened]
                    opened.row = None
                self._events.post(opened.listener, event)
