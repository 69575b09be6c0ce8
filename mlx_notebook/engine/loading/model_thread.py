"""The sources of the models in use, each fetched and read once, on a thread of its own."""

import logging
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mlx_notebook.protocol.backend import Emit
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.protocol.events import Progress
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.storage.model_folders import Signature, is_named, local_folder, signature

if TYPE_CHECKING:
    from mlx_notebook.engine.loading.model_files import Source

CLOSE_SECONDS = 10


@dataclass
class _Entry:
    spec: ModelSpec
    files: Signature
    progress: Progress
    source: "Future[Source]" = field(default_factory=Future)
    watchers: list[Emit] = field(default_factory=list)


class Library:
    def __init__(self, on_outdated: Callable[["Source"], None]) -> None:
        self._on_outdated = on_outdated
        self._lock = threading.RLock()
        self._entries: dict[Hashable, _Entry] = {}
        self._threads: list[threading.Thread] = []
        self._closed = False

    def get(self, spec: ModelSpec, trust_remote_code: bool, emit: Emit) -> "Future[Source]":
        """Files that have changed on disk make a new source, so that new weights never meet old KV."""
        key, files = _identity(spec), signature(spec)
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or entry.files != files or (entry.source.done() and entry.source.exception()):
                if entry and (old := _result(entry)):
                    self._on_outdated(old)
                entry = self._entries[key] = _Entry(spec, files, Progress("load", spec.name))
                thread = threading.Thread(
                    target=self._read, args=(entry, trust_remote_code), name="mlx_notebook fetch", daemon=True
                )
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                thread.start()
            if not entry.source.done():
                entry.watchers.append(emit)
                emit(entry.progress)
            return entry.source

    def remove(self, name: str | None) -> bool:
        """Forget one model, or all. False if there is no such model."""
        with self._lock:
            keys = [key for key, entry in self._entries.items() if is_named(entry.spec, name)]
            for key in keys:
                del self._entries[key]
        return bool(keys)

    def close(self) -> None:
        self._closed = True
        for thread in self._threads:
            thread.join(CLOSE_SECONDS)

    def _read(self, entry: _Entry, trust_remote_code: bool) -> None:
        def report(progress: Progress) -> None:
            if self._closed:
                raise ChatError("The engine was closed. Send the request again.")
            with self._lock:
                entry.progress = progress
                for emit in entry.watchers:
                    emit(progress)

        name = entry.spec.name
        try:
            from mlx_notebook.engine.loading.download import fetch
            from mlx_notebook.engine.loading.model_files import Source

            # Their advice would land in some cell's output, where nbval compares it.
            for library in ("transformers", "huggingface_hub"):
                logging.getLogger(library).setLevel(logging.ERROR)
            folder = fetch(entry.spec, trust_remote_code, lambda *sizes: report(Progress("download", name, *sizes)))
            report(Progress("load", name))
            entry.source.set_result(Source(entry.spec, folder, trust_remote_code))
        except BaseException as error:
            entry.source.set_exception(as_chat_error(error, f"Loading {name}", "Check its files."))
        entry.watchers = []


def _identity(spec: ModelSpec) -> Hashable:
    return (
        local_folder(spec.name) or spec.name,
        spec.revision,
        local_folder(spec.adapter_path) or spec.adapter_path,
    )


def _result(entry: _Entry) -> "Source | None":
    return entry.source.result() if entry.source.done() and not entry.source.exception() else None
