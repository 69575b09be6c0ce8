"""A call that is interrupted at any moment either happened or did not, and leaves nothing stuck."""

import random
import signal

import pytest
from support.interrupts import elsewhere, interrupt_at

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime as runtime

QUESTION = [{"role": "user", "content": "whole"}]


class Busy:
    """A session with a turn running and one waiting for it, and a sweep with rows that are yet to be sent."""

    def __init__(self, model="m", **options):
        self.model, self.options = model, options
        self.session = mn.Session(model)
        self.replies = [self.session.send(text, **options) for text in ("first", "second")]
        self.sweep = mn.Session(model).sweep("row {{ n }}", {"n": range(3)}, **options)

    def outcome(self):
        """Wait for everything, check that the session still works, and describe how it all ended."""
        while list(runtime.pending):
            runtime.pending.wait()
        assert self.sweep.done
        asked = [message["content"] for message in self.session.messages if message["role"] == "user"]
        assert self.session.send("next", **self.options).finish_reason in ("stop", "length")
        return asked, [reply.finish_reason for reply in (*self.replies, *self.sweep)]


CALLS = {
    "send": lambda busy: busy.session.send("third", **busy.options),
    "send at once": lambda busy: mn.Session(busy.model).send("alone", **busy.options),
    "complete": lambda busy: mn.complete(QUESTION, model=busy.model, **busy.options),
    "sweep": lambda busy: mn.Session(busy.model).sweep("new {{ n }}", {"n": range(3)}, **busy.options),
    "then": lambda busy: busy.sweep.then("more", **busy.options),
    "cancel": lambda busy: busy.replies[0].cancel(),
    "cancel a row": lambda busy: busy.sweep[0].cancel(),
    "cancel a sweep": lambda busy: busy.sweep.cancel(),
    "stop": lambda busy: runtime.pending.cancel(),
    "undo": lambda busy: busy.session.undo(2),
    "reset": lambda busy: busy.session.reset(),
    "unload": lambda busy: mn.unload(),
}


def check_scripted(engine, call, trials, number=signal.SIGINT):
    mn.configure(max_batch=1)

    def trial(action, moment):
        engine.manual = True
        engine.calls.clear()
        busy = Busy()
        moments = interrupt_at(moment, lambda: action(busy), number)

        def settle():
            engine.manual = False
            for request in list(engine.calls):
                request.finish("done")
            return busy.outcome()

        return moments, elsewhere(settle)

    _, did_not = trial(lambda busy: None, 0)
    moments, happened = trial(call, 0)
    for moment in random.Random(0).choices(range(1, moments + 1), k=trials):
        assert trial(call, moment)[1] in (did_not, happened), f"Moment {moment} of {moments}"


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_call_either_happened_or_did_not(engine, name):
    check_scripted(engine, CALLS[name], trials=84)  # With twelve calls, that is over 1,000 interrupts.


@pytest.mark.parametrize("name", ["send at once", "cancel a sweep"])
def test_an_alarm_that_raises_is_as_safe_as_an_interrupt(engine, name):
    check_scripted(engine, CALLS[name], trials=25, number=signal.SIGALRM)


def test_an_interrupt_ends_the_replay_of_a_long_sweep_early(engine, monkeypatch):
    def submit(request, emit, submit=engine.submit):
        if len(engine.calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return submit(request, emit)

    monkeypatch.setattr(engine, "submit", submit)
    with pytest.raises(KeyboardInterrupt):
        mn.Session("m").sweep("{{ n }}", {"n": range(100)})
    elsewhere(runtime.pending.wait)
    assert len(engine.calls) == 5


WITH_WAITS = {
    **{name: CALLS[name] for name in ("send at once", "sweep", "cancel", "cancel a sweep", "unload")},
    "text": lambda busy: busy.replies[1].text,
    "stream": lambda busy: list(busy.replies[1].stream()),
    "status": lambda busy: mn.status(),
    "configure": lambda busy: mn.configure(max_batch=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [False, True])
def test_interrupts_leave_the_real_engine_working(tiny, tmp_path, is_recorded):
    chance = random.Random(0)
    mn.record(tmp_path / "replies.jsonl" if is_recorded else None, "auto")

    def trial(call, moment):
        # A new seed makes a new request, so that a recording cannot answer it.
        busy = Busy(tiny, max_tokens=1, seed=chance.randrange(2**32))
        moments = interrupt_at(moment, lambda: call(busy))
        _, endings = elsewhere(busy.outcome, seconds=90)
        assert None not in endings
        return moments

    for call in WITH_WAITS.values():
        for moment in chance.choices(range(1, trial(call, 0) + 1), k=3):
            trial(call, moment)
    assert (mn.status().running, mn.status().waiting) == (0, 0)
