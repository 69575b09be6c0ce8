"""The comparison with llama-server must be fair to it: the same work, at its best setting."""

import json
import os
import sys
import threading
import time
from argparse import Namespace
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import psutil
import pytest

from benchmarks import common, converted, peers, threads
from benchmarks.our_process import our_process
from benchmarks.peer_search import Trial, best, contenders, search
from benchmarks.peer_servers import PATIENCE, Peer, PeerFailedError, Server, Setting
from benchmarks.workloads import BURST, COLD, FOLLOW_UP, SMALL, SWEEP, WARM_UP, Timed

A, B, C, D = (Setting(slots, attention) for slots in (1, 8) for attention in ("off", "on"))


@pytest.fixture
def server():
    """A stand-in for llama-server. Every prompt is 7 tokens, and a reply stops after 2 unless it ignores its end."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            tokens = request["max_tokens"] if request.get("ignore_eos") else 2
            time.sleep(tokens / 1000)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"usage": {"prompt_tokens": 7, "completion_tokens": tokens}}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield Server(f"http://127.0.0.1:{http.server_port}", pid=0)
        http.shutdown()


def test_the_peer_writes_as_many_tokens_as_we_did(server):
    theirs = server.timed([WARM_UP] * 3, Timed(1, [7, 7, 7], [5, 1, 9]), limit=30)
    assert theirs.completion_tokens == [5, 1, 9]


def test_prompts_of_different_sizes_end_the_benchmark(server):
    with pytest.raises(SystemExit, match="DIFFERENT WORK"):
        server.timed([WARM_UP], Timed(1, [8], [5]), limit=30)


def test_a_run_stops_at_its_limit(server):
    with pytest.raises(TimeoutError):
        server.timed([WARM_UP], Timed(1, [7], [5000]), limit=0.05)


@pytest.mark.parametrize(
    ("abandon", "limits", "finished"),
    [(True, [PATIENCE, 11, 11, 8.8], [A, C, D]), (False, [PATIENCE] * 4, [A, B, C, D])],
)
def test_the_search_abandons_only_what_cannot_win(abandon, limits, finished):
    times, given = {A: 10, B: 30, C: 8, D: 8.5}, []

    def attempt(setting, limit):
        given.append(limit)
        if times[setting] > limit:
            raise TimeoutError
        return Trial(setting, {BURST: times[setting]}, 0)

    trials = search([A, B, C, D], attempt, abandon)
    assert given == pytest.approx(limits)
    assert [trial.setting for trial in trials] == finished
    assert best(trials, BURST).setting == C
    assert contenders(trials) == [C, D]


def test_a_peer_that_fails_loses_only_that_setting_and_a_rivals_time_is_the_limit():
    def attempt(setting, limit):
        if setting == A:
            raise PeerFailedError("it crashed")
        return Trial(setting, {BURST: limit}, 0)

    (trial,) = search([A, B], attempt, abandon=True, rivals=[Trial(C, {BURST: 10}, 0)])
    assert (trial.setting, trial.seconds[BURST]) == (B, pytest.approx(11))


def test_a_setting_that_wins_only_the_follow_up_stays_in_the_contest():
    times = {A: (5, 0.2), B: (9, 0.1), C: (9, 0.2)}
    trials = [Trial(setting, {COLD: cold, FOLLOW_UP: warm}, 0) for setting, (cold, warm) in times.items()]
    assert contenders(trials) == [A, B]


@pytest.mark.parametrize(("every_setting", "on_the_second_model"), [(False, [C]), (True, [A, B, C, D])])
def test_a_later_model_skips_the_settings_that_lost(monkeypatch, every_setting, on_the_second_model):
    times, tried = {A: 10, B: 30, C: 8, D: 9}, []

    def burst(server, sizes, ours, limit):
        tried.append(server.setting)
        return {BURST: Timed(times[server.setting], [], [])}

    monkeypatch.setitem(peers.CONTESTS, "burst", peers.Contest(None, burst, [A, B, C, D]))
    monkeypatch.setattr(peers, "serving", lambda *given: nullcontext(Namespace(setting=given[-1], pid=0)))
    for name, result in {"cores": [0], "read_bandwidth": 1e9, "peak_memory": 1, "_find": "program"}.items():
        monkeypatch.setattr(peers, name, Mock(return_value=result))
    monkeypatch.setattr(Peer, "at", lambda program: Peer("llama.cpp", program))
    monkeypatch.setattr(converted, "for_llama_cpp", lambda *given: "model.gguf")
    comparison = peers.Comparison(Namespace(ours_only=False, llama=None, sizes=SMALL, every_setting=every_setting))
    for model in ("small", "large"):
        tried.clear()
        row = peers.Row(model, 4, {BURST: Timed(2, [], [])})
        comparison._time_theirs(row, "burst")
        assert row.ratio(BURST) == 4
    assert sorted(tried, key=str) == on_the_second_model


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark needs Linux.")
def test_our_process_has_its_own_threads_and_cores_and_no_disk_cache(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.setenv("MLX_NOTEBOOK_DISK_CACHE", str(tmp_path))
    cpus = [min(os.sched_getaffinity(0))]
    with our_process(tiny, 1, cpus) as process:
        child = psutil.Process(process.loaded.pid)
        assert (child.environ()["OMP_NUM_THREADS"], child.environ()["MLX_NOTEBOOK_DISK_CACHE"]) == ("1", "0")
        assert child.cpu_affinity() == cpus
        assert process.loaded.peak_memory > process.loaded.weight_bytes > 0
    assert os.environ["OMP_NUM_THREADS"] == "7"


def test_our_times_alone_are_not_shown_beside_targets_for_ratios():
    row = peers.Row("135M", 4, {BURST: Timed(2, [], [])})
    assert peers.table([row]).splitlines()[2:] == ["| 135M, 4 bits | 2 s | 0 |"]


def test_the_table_marks_each_miss():
    theirs = Trial(A, {BURST: 4.0, SWEEP: 5.0}, 7e6)
    row = peers.Row("135M", 4, {BURST: Timed(2, [], []), SWEEP: Timed(2, [], [])}, {BURST: theirs, SWEEP: theirs})
    assert peers.table([row]).splitlines()[2:] == [
        "| 135M, 4 bits | 2.00 (2 s, 4 s) | **2.50** (2 s, 5 s) | 0 and 7 |",
        "| Target | 1.75 | 3.5 |  |",
    ]


def test_a_failed_conversion_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(converted, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(converted, "for_us", lambda model, bits: tmp_path)
    monkeypatch.setattr("benchmarks.to_gguf.write_gguf", lambda folder, destination: destination.write_text("whole"))
    quantize = tmp_path / "llama-quantize"
    quantize.write_text('#!/bin/sh\necho half > "$3"\necho disk full >&2\nexit 1\n')
    quantize.chmod(0o700)
    with pytest.raises(SystemExit, match="disk full"):
        converted.for_llama_cpp("SmolLM2-135M", 8, str(quantize))
    assert [path.name for path in tmp_path.glob("cache/*/*")] == ["f16.gguf"]


@pytest.mark.parametrize(("percents", "warns"), [([3, 5, 100], False), ([3, 60, 0], True)])
def test_other_programs_on_our_cores_bring_a_warning(monkeypatch, capsys, percents, warns):
    monkeypatch.setattr(os, "sched_getaffinity", Mock(return_value={0, 1}), raising=False)
    monkeypatch.setattr(psutil, "cpu_percent", Mock(return_value=percents))
    common.warn_if_busy()
    assert ("BUSY" in capsys.readouterr().out) == warns


def test_thread_counts_reach_every_core():
    assert [threads.thread_counts(cores) for cores in (1, 2, 6, 8)] == [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8]]
