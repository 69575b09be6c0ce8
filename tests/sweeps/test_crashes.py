"""Sweeps in processes that are killed, or that share a folder."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

import pytest
from support.kernels import child_environment
from support.mock_server import MockServer, echo

import mlx_notebook as mn

pytestmark = pytest.mark.slow
# It prints each row as it is checked, and at the end how many were reused, and the replies.
SWEEP = """
import json, sys
import mlx_notebook as mn
from mlx_notebook.api.sweep import rows_of
size, options = json.loads(sys.argv[1])
mn.configure(max_batch=4)
runs = mn.Session().sweep("q{{ n }}", {"n": range(size)}, expect=lambda _, row: not print(row["n"], flush=True), **options)
replies = [reply.text for reply in runs]
assert runs.pass_rate == 1
print(json.dumps([rows_of(runs).reused, replies]))
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(size, **options):
        command = [sys.executable, "-W", "error::UserWarning", "-c", SWEEP, json.dumps([size, options])]
        children.append(subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, text=True))
        return children[-1]

    monkeypatch.chdir(tmp_path)
    children = []
    yield start
    for child in children:
        child.kill()
        child.communicate()


def kill_at_a_seeded_moment(child, after_rows, seed):
    """The rows that it had reported as finished."""
    lines = [child.stdout.readline() for _ in range(after_rows)]
    time.sleep(random.Random(seed).uniform(0, 0.03))
    child.kill()
    return set(map(int, [*lines, *child.stdout]))


def result_of(child):
    printed = child.communicate(timeout=120)[0]
    assert child.returncode == 0
    return json.loads(printed.splitlines()[-1])


def test_a_server_is_never_asked_again_for_a_row_that_had_finished(start):
    with closing(MockServer(lambda body: [0.02, *echo(body)])) as server:
        finished = set()
        for seed in range(4):
            server.bodies.clear()
            reported = kill_at_a_seeded_moment(start(300, model="m", base_url=server.url), len(finished) + 20, seed)
            assert not finished & {int(body["messages"][0]["content"][1:]) for body in server.bodies}
            finished |= reported
        assert not mn.runs().ended.any()
        with pytest.warns(UserWarning, match="did not finish"):
            # A reply is written before its check runs and its grades just after, so the last few may lack those.
            assert len(mn.Sweep.load(mn.runs().index[0])) >= 40
        server.bodies.clear()
        reused, replies = result_of(start(300, model="m", base_url=server.url))
    assert replies == [f"q{n}" for n in range(300)] and 80 <= len(finished) <= reused == 300 - len(server.bodies)
    assert mn.runs().ended.tolist() == [True]


def test_a_local_sweep_that_was_killed_twice_gives_the_replies_of_one_that_was_not(start, tiny):
    options, finished = {"model": tiny, "max_tokens": 40, "temp": 1}, set()
    for seed in range(2):
        finished |= kill_at_a_seeded_moment(start(150, **options), len(finished) + 10, seed)
    reused, replies = result_of(start(150, **options))
    assert 20 <= len(finished) <= reused < 150
    assert replies == [reply.text for reply in mn.Session().sweep("q{{ n }}", {"n": range(150)}, fresh=True, **options)]


def test_kernels_that_share_a_folder_each_keep_a_whole_run(start):
    with closing(MockServer(lambda body: [0.01, *echo(body)])) as server:
        children = [start(size, model="m", base_url=server.url) for size in (400, 400, 401)]
        assert [result_of(child)[0] for child in children] == [0, 0, 0]
    assert Counter(mn.runs().rows) == {400: 2, 401: 1}
    for number, size in mn.runs().rows.items():
        assert [reply.text for reply in mn.Sweep.load(number)] == [f"q{n}" for n in range(size)]
