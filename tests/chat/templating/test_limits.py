"""A template's output has a cap. Its work has none, since it is the user's own code, and an interrupt stops it."""

import itertools
import signal
import threading
import tracemalloc

import pandas as pd
import pytest

import mlx_notebook as mn
from mlx_notebook.chat.templating.render import render, render_option

VARIABLES = {"itertools": itertools, "long": "word " * 200_000}
TEXT = "the limit is 4,000,000 characters"


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(1000) %}{{ long }}{% endfor %}",
        "{% for i in itertools.count() %}" + "x" * 1000 + "{% endfor %}",
        "{{ range(10**12) }}",
    ],
    ids=lambda value: value[-50:],
)
def test_too_much_output_is_refused_before_it_takes_much_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(mn.ChatError, match=TEXT):
            render(source, VARIABLES)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("source", ["{{ range(10**9) }}", "{{ itertools.repeat('a') }}", "a{{ long * 5 }}"])
def test_a_flag_has_the_same_cap(source):
    with pytest.raises(mn.ChatError, match=TEXT):
        render_option(source, VARIABLES, repeats=True)


def test_an_interrupt_stops_a_template_that_never_ends_and_nothing_is_sent(engine):
    main = threading.get_ident()
    interrupt = threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGINT])
    endless = "{% set _ = start() %}{% for i in range(10**30) %}{% endfor %}"
    with pytest.raises(KeyboardInterrupt):
        mn.Session("m").sweep(endless, {"start": [interrupt.start]})
    assert not engine.calls


def test_a_table_far_too_long_is_refused_from_its_first_rows(monkeypatch):
    written, to_csv = [], pd.DataFrame.to_csv
    monkeypatch.setattr(pd.DataFrame, "to_csv", lambda table, **how: written.append(len(table)) or to_csv(table, **how))
    with pytest.raises(mn.ChatError, match=TEXT):
        render("{{ table }}", {"table": pd.DataFrame({"text": ["x" * 999] * 1_000_000})})
    assert sum(written) < 6000


def test_what_people_really_bring_fits():
    rows = [{"n": n, "text": "Some text"} for n in range(100_000)]
    listed = render("{% for row in rows %}{{ loop.index }}. {{ row['text'] | upper }}\n{% endfor %}", {"rows": rows})
    assert listed.endswith("\n100000. SOME TEXT\n")
    assert len(render("{{ 'a' * 4000000 }}", {})) == 4_000_000
    assert render("{{ range(3 * 10**6) | sum }}", {}) == "4499998500000"
    # A text that is too long for a prompt may still be cut down to fit one.
    corpus = {"text": "ab" * 10**7, "parts": ["c" * 10**6] * 9}
    assert render("{{ (text ~ '!')[-3:] }} {{ text | upper | truncate(5) }} {{ (parts | join)[0] }}", corpus) == (
        "ab! AB... c"
    )
