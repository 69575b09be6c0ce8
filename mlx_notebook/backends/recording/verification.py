"""Asking the engine whether it would still give a recorded reply."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from mlx_notebook.filesystem.model_folders import local_folder
from mlx_notebook.protocol.backend import Backend, Cancel, Emit
from mlx_notebook.protocol.errors import MissingRevisionError, RecordingError
from mlx_notebook.protocol.events import Called, Delta, Event, Failed, Finished, Started
from mlx_notebook.protocol.request import Expected, ModelSpec, Request
from mlx_notebook.protocol.result import Json, Result
from mlx_notebook.store.recording.contents import REGENERATE

_DERIVED = ("text", "thinking", "tool_calls", "finish", "dropped_messages")  # These follow from an entry's tokens.


def at_commit(model: ModelSpec, commit: str | None) -> ModelSpec:
    """The model at the Hub commit that a recording names, unless the user chose a revision or a folder."""
    return model if model.revision or local_folder(model.name) else replace(model, revision=commit)


def verify(
    engine: Backend,
    request: Request,
    recorded: Json,
    tolerance: float,
    file_name: str,
    emit: Emit,
    on_pass: Callable[[Finished], object],
) -> Cancel:
    """Check an entry against the model.

    If it passes, `on_pass` is called and `emit` has had only progress and notices, so that nothing is shown of a
    reply that may yet fail. Otherwise `emit` gets the ending.
    """
    model = at_commit(request.model, recorded["weights"].get("revision"))
    result = Result.from_json(recorded)
    token_ids, ending = tuple(token[0] for token in recorded["tokens"]), cast(Finished, result.ending)
    expected = Expected(tuple(result.prompt_ids), token_ids, tolerance, ending.scores, ending.cause == "loop")
    events: list[Event] = []

    def fail(problem: object, remedy: str = "If that is intended") -> None:
        emit(Failed(RecordingError(f"{file_name} does not verify. {problem} {remedy}, run {REGENERATE}.")))

    def receive(event: Event) -> None:
        events.append(event)
        match event:
            case Finished():
                now = Result.from_events(events, event).to_json()
                if edited := [key for key in _DERIVED if now.get(key) != recorded.get(key)]:
                    fail(f"An entry's {edited[0]} is not what its tokens give, so it has been edited.")
                else:
                    on_pass(event)
            case Failed(error=MissingRevisionError()) if model != request.model:
                # The user's own cache may still hold that commit as `main`, and refresh would then record it again.
                fail(
                    f"It was made with commit {model.revision} of {model.name}, which is no longer on the Hub.",
                    f"To move to the current one, run `hf download {model.name} config.json`. Then",
                )
            case Failed(error=RecordingError() as error):
                fail(error)
            case Started() | Delta() | Called():
                pass
            case _:
                emit(event)

    return engine.submit(replace(request, model=model, expected=expected), receive)
