"""A session's history while replies end on other threads, as they do on a real back end."""

import threading
import time

import mlx_notebook as mn
from mlx_notebook.chat.replies.feed import follow_ups


def on_a_thread(function):
    thread = threading.Thread(target=function, name="delivering")
    thread.start()
    thread.join()


def test_the_thread_that_delivers_an_ending_sends_no_further_request(engine, monkeypatch):
    senders, submit = [], engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda *given: senders.append(threading.current_thread().name) or submit(*given)
    )
    engine.manual, session = True, mn.Session("m")
    session.send("One"), session.send("Two")
    on_a_thread(lambda: engine.calls[0].finish("1"))
    follow_ups.drain()
    assert senders == ["MainThread", "mlx_notebook follow-ups"] and engine.calls[1].contents == ["One", "1", "Two"]


def test_a_turn_that_is_sent_while_a_failure_spreads_stays_in_the_history(engine):
    engine.manual, session, go_on = True, mn.Session("m"), threading.Event()
    for text in "abc":
        session.send(text)
    session.add("user", "behind c")
    follow_ups.post(go_on.wait, 30)
    on_a_thread(engine.calls[0].fail)
    engine.manual = False
    reply = session.send("new")
    go_on.set()
    follow_ups.drain()
    assert reply.text == "new" and [message["content"] for message in session.messages] == ["new", "new"]


def test_a_wait_ends_only_after_what_follows_the_reply_has_begun(engine):
    engine.manual, session = True, mn.Session("m")
    first, second = session.send("One"), session.send("Two")
    threading.Timer(0.05, engine.calls[0].fail).start()
    follow_ups.post(time.sleep, 0.2)
    assert first.error and second.done


def test_cancelling_from_a_users_thread_stops_the_back_end_before_it_returns(engine):
    engine.manual, seen = True, []
    reply = mn.Session("m").send("One")
    follow_ups.post(time.sleep, 0.2)
    on_a_thread(lambda: (reply.cancel(), seen.append(engine.calls[0].cancelled)))
    assert seen == [True]
