import signal
import threading

import pytest
from support.interrupts import elsewhere, interrupt_at

from mlx_notebook import interrupts
from mlx_notebook.interrupts import StateLock, interruptible, uninterrupted


@pytest.fixture(autouse=True)
def usual_handler():
    """A test run that a shell started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def test_interrupts_are_held_until_the_outermost_block_ends_and_then_raised_once():
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append("interrupt"))
    with uninterrupted():
        with uninterrupted():
            press()
            press()
        heard.append("end")
    assert heard == ["end", "interrupt"]


def test_an_interrupt_is_not_lost_when_the_block_raises():
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        press()
        raise ValueError


def test_a_wait_inside_a_block_gets_the_interrupt_and_the_clearing_up_after_it_is_safe():
    steps = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        press()
        with pytest.raises(KeyboardInterrupt), interruptible():
            steps.append("waited")
        press()
        steps.append("cleared up")
    assert steps == ["cleared up"]


def test_a_later_interrupt_gets_through_a_block_that_has_stalled(monkeypatch):
    steps = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        press()
        steps.append("held")
        monkeypatch.setattr(interrupts, "PATIENCE_SECONDS", -1)
        press()
        steps.append("held again")
    assert steps == ["held"]


def test_an_ignored_interrupt_stays_ignored():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with uninterrupted():
        press()
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_no_moment_leaves_a_lock_held_or_its_change_half_made():
    lock, steps = StateLock(), []

    def change():
        with lock:
            steps.append(threading.get_ident())
            with lock:
                steps.pop()
        return steps

    for moment in range(1, interrupt_at(0, change) + 1):
        interrupt_at(moment, change)
        assert elsewhere(change) == []
