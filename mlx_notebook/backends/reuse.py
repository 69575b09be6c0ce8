"""The back end that answers from a store, and asks another back end for what the store lacks."""

from dataclasses import replace

from mlx_notebook.protocol.backend import Backend, Cancel, Emit, Submit
from mlx_notebook.protocol.events import Event, Failed, Finished, Started
from mlx_notebook.protocol.request import Request
from mlx_notebook.protocol.result import Result
from mlx_notebook.store.store import Store


class Reusing:
    """A `Backend` that can do whatever the one behind it can."""

    def __init__(self, store: Store, behind: Backend) -> None:
        self._store, self._behind, self.capabilities = store, behind, behind.capabilities

    def submit(self, request: Request, emit: Emit) -> Cancel:
        return submit_with_store(self._store, self._behind.submit, self._store.prepare(request), emit)


def submit_with_store(store: Store, generate: Submit, request: Request, emit: Emit) -> Cancel:
    """A stored reply is given before this returns. A new one is reported as finished only once it is stored."""
    weights = store.weights_of(request.model)
    if result := store.find(request, weights):
        return replay(result, request, emit)
    events: list[Event] = []

    def receive(event: Event) -> None:
        if isinstance(event, Finished):
            result = Result.from_events(events, event)
            store.keep(request, weights, result, lambda error: emit(Failed(error) if error else event))
        else:
            events.append(event)
            emit(event)

    return generate(request, receive)


def replay(result: Result, request: Request, emit: Emit) -> Cancel:
    """Give a whole reply at once, which leaves nothing to cancel."""
    source = result.ending.source if isinstance(result.ending, Finished) else None
    note = (
        "The reply of an earlier run was reused." if source == "reused" else f"The reply was {source} from a recording."
    )
    for event in result.events(note, request.options.prefill):
        emit(replace(event, is_stored=True) if isinstance(event, Started) else event)
    return lambda: None
