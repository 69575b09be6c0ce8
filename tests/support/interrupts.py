"""Interrupting a call at a chosen moment, and noticing a hang without joining it."""

import gc
import inspect
import signal
import sys
import threading
from concurrent.futures import Future


def interrupt_at(moment, action, number=signal.SIGINT):
    """Run `action`, and raise a real signal at its n-th moment. Returns how many moments it got through.

    A moment is a place where Python runs signal handlers: as a function begins, or as a built-in one returns.
    """
    passed, was_raised = 0, False

    def count(frame, event, _):
        nonlocal passed
        # Python drops an exception from a weak reference's callback, or from a generator that it is discarding.
        if "weakref" in frame.f_code.co_filename or frame.f_code.co_filename == __file__:
            return
        if event == "c_return" or (event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR):
            passed += 1
            if passed == moment:
                signal.raise_signal(number)

    handler = signal.signal(number, signal.default_int_handler)
    gc.disable()
    try:
        sys.setprofile(count)
        action()
    except KeyboardInterrupt:
        was_raised = True
    finally:
        sys.setprofile(None)
        gc.enable()
        left = signal.signal(number, handler)
    assert left is signal.default_int_handler
    assert was_raised == (0 < moment <= passed), "The interrupt was swallowed."
    return passed


def elsewhere(function, seconds=30):
    """What a function returns on another thread, which a lock that this thread has left held would block."""
    result = Future()

    def run():
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result(seconds)
