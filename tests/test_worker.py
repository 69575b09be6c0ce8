"""The one wrapper of a thread and a queue."""

import threading

from support.waiting import eventually

from mlx_notebook.worker import Worker


def test_calls_run_in_order_and_one_that_raises_stops_no_other(caplog):
    worker, seen = Worker("test"), []
    for call in (lambda: seen.append(1), lambda: 1 / 0, lambda: seen.append(2)):
        worker.post(call)
    worker.finish()
    assert seen == [1, 2] and not worker.is_running and "test thread failed" in caplog.text


def test_an_idle_thread_ends_and_the_next_call_starts_another():
    seen = []
    worker = Worker("test", 0, before_end=lambda: seen.append("end"))
    for number in range(2):
        worker.post(seen.append, number)
        eventually(lambda: not worker.is_running)
    assert [each for each in seen if each != "end"] == [0, 1] and seen[-1] == "end"


def test_a_paused_worker_leaves_its_calls_to_its_owner_until_it_resumes():
    worker, threads = Worker("test", paused=True), []
    for _ in range(2):
        worker.post(lambda: threads.append(threading.current_thread().name))
    worker.run_next()
    assert worker.has_calls and not worker.is_running
    worker.resume()
    worker.finish()
    assert threads == ["MainThread", "mlx_notebook test"]
