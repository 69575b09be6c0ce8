"""Holding a request back until something else is ready, while it can still be cancelled."""

from collections.abc import Callable
from concurrent.futures import Future

from mlx_notebook.protocol.backend import Cancel, Emit
from mlx_notebook.protocol.errors import as_chat_error
from mlx_notebook.protocol.events import Cancelled, Ending, Failed

# Its result is None to let the waiting requests go on, or else the ending that they all get.
Gate = Future[Ending | None]


def postpone(gate: Gate, submit: Callable[[], Cancel], emit: Emit) -> Cancel:
    """Call `submit` on the thread that opens the gate. Whatever happens, `emit` gets exactly one ending."""
    submitted: Future[Cancel] = Future()
    submitted.add_done_callback(lambda _: emit(Cancelled("")) if submitted.cancelled() else None)

    def resume(_: Gate) -> None:
        if not submitted.set_running_or_notify_cancel():
            return
        if (ending := gate.result()) is None:
            try:
                submitted.set_result(submit())
                return
            except Exception as error:
                ending = Failed(as_chat_error(error, "Sending the request"))
        submitted.set_result(lambda: None)
        emit(ending)

    def cancel() -> None:
        if not submitted.cancel():
            submitted.add_done_callback(lambda _: submitted.result()())

    gate.add_done_callback(resume)
    return cancel
