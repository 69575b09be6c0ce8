"""A template that runs away is refused early, and large ones that people really write are not."""

import itertools
import tracemalloc

import jinja2
import numpy as np
import pandas as pd
import pytest

import mlx_notebook as mn
from mlx_notebook.chat.templating import budget
from mlx_notebook.chat.templating.render import names_in, render, render_option

VARIABLES = {"itertools": itertools, "long": "word " * 200_000}
TEXT, STEPS, DIGITS = "the limit is 4,000,000 characters", "steps, which is the limit", "10,000 digits"


def grown(start, step):
    loop = f"{{% for _ in range(100) %}}{{% set ns.v = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(v={start}) %}}{loop}{{{{ ns.v }}}}"


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{% for i in range(10**9) %}x{% endfor %}", STEPS),
        ("{% for i in range(10**30) %}{% endfor %}", STEPS),
        ("{% for i in range(1000) %}{{ long }}{% endfor %}", TEXT),
        ("{% for i in range(10**6) %}" + "x" * 1000 + "{% endfor %}", TEXT),
        ("{% set x %}{% for i in range(1000) %}{{ long ~ i }}{% endfor %}{% endset %}", TEXT),
        ("{% macro m() %}{% for i in range(10**5) %}" + "x" * 9999 + "{% endfor %}{% endmacro %}{{ m()[0] }}", TEXT),
        ("{{ 'a' * 10**9 }}", TEXT),
        ("{{ 10**9 * [0] }}", TEXT),
        ("{{ [long] * 1000 }}", TEXT),
        ("{{ ([long] * 1000) | tojson }}", TEXT),
        ("{{ ''.join([long] * 1000) }}", STEPS),
        ("{{ range(1000) | join(long) }}", TEXT),
        ("{{ 'a' | center(10**9) }}", TEXT),
        ("{{ 'a' | center(width=10**9) }}", TEXT),
        ("{{ long | replace(' ', '\n') | indent(5000) }}", TEXT),
        ("{{ long | replace('o', long) }}", TEXT),
        ("{{ long | wordwrap(5, wrapstring=long) }}", TEXT),
        ("{{ [1] | batch(10**9, 0) | list }}", TEXT),
        ("{{ [1] | tojson(10**9) }}", TEXT),
        ("{{ 'a'.ljust(10**9) }}", TEXT),
        ("{{ '1'.zfill(10**9) }}", TEXT),
        ("{{ '%1000000000d' % 1 }}", TEXT),
        ("{{ '%*d' | format(10**9, 1) }}", TEXT),
        ("{{ '{:>{}}'.format(1, 10**9) }}", TEXT),
        ("{{ format(1.5, '.1000000000f') }}", TEXT),
        ("{{ lipsum(10**7) }}", TEXT),
        ("{{ range(10**9) | list }}", STEPS),
        ("{{ sum(range(10**12)) }}", STEPS),
        ("{{ 9 ** (9 ** 9) }}", DIGITS),
        ("{{ pow(9, 9 ** 9) }}", DIGITS),
        (grown("3", "ns.v * ns.v"), DIGITS),
        (grown("'a'", "ns.v ~ ns.v"), TEXT),
        (grown("'a'", "ns.v + ns.v"), TEXT),
        (grown("'a'", "'{0}{0}'.format(ns.v)"), TEXT),
    ],
    ids=lambda value: value[-50:],
)
def test_a_runaway_is_refused_before_it_takes_much_memory(source, limit):
    tracemalloc.start()
    try:
        names_in(source)
        with pytest.raises(mn.ChatError, match=limit):
            render(source, VARIABLES)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in itertools.count() %}{% endfor %}",
        "{% for i in itertools.count() if i < 0 %}{% endfor %}",
        "{% for i in itertools.count() %}{{ loop.length }}{% endfor %}",
        "{% for i in range(999) %}{% for j in range(999) %}{% for k in range(999) %}{% endfor %}{% endfor %}{% endfor %}",
        "{% for i in [1] recursive %}{% if loop.depth < 50 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(50) }}",
        "{% for i in range(1000) %}{% set x = long.upper() %}{% endfor %}",
        "{{ itertools.count() | select('lt', 0) | first }}",
        grown("[]", "[ns.v, ns.v]"),
    ],
)
def test_work_that_makes_nothing_for_ever_is_refused(monkeypatch, source):
    monkeypatch.setattr(budget, "MAX_STEPS", 20_000)
    with pytest.raises(mn.ChatError, match="more than 20,000 steps"):
        render(source, VARIABLES)


@pytest.mark.parametrize("source", ["{{ 'a' * 10**9 }}", "{{ range(10**9) }}", "a{{ 'a' * 10**9 }}"])
def test_a_flag_has_the_same_limits(source):
    with pytest.raises(mn.ChatError, match="limit"):
        render_option(source, {}, repeats=True)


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
    # A text that is too long for a prompt may still be cut down to fit one.
    corpus = {"text": "ab" * 10**7, "parts": ["c" * 10**6] * 9}
    assert render("{{ (text ~ '!')[-3:] }} {{ text | upper | truncate(5) }} {{ (parts | join)[0] }}", corpus) == (
        "ab! AB... c"
    )


def test_each_rendering_has_a_budget_of_its_own():
    assert [render("{% for i in range(1500000) %}{% endfor %}.", {}) for _ in range(2)] == [".", "."]


@pytest.mark.parametrize(
    "source",
    [
        "{{ 2 ** 10 }} {{ 2 ** -1 }} {{ 1 ** (10 ** 100) }} {{ 1.5 * 2 }} {{ 7 % 4 }} {{ [1] + [2] }} {{ 1 ~ 2 ~ none }}",
        "{{ (array * 2 + 1).tolist() }} {{ ([1, 2] * array).tolist() }} {{ '-' * array[1] }} {{ 'a' * -1 }}",
        "{{ 'a' | center }}|{{ 'a\nb' | indent('> ', true) }}|{{ 'a b' | wordwrap(1) }}|{{ 2.55 | round(1, 'floor') }}",
        "{{ 'aa' | replace('a', 1, 1) }} {{ '%5s %d%%' | format('a', 2) }} {{ '%(a)s' % {'a': 1} }} {{ 'a'.rjust(3, '.') }}",
        "{{ range(5) | batch(2, 0) | list }} {{ range(5) | slice(2) | list }} {{ {'a': [1]} | tojson(2) }}",
        "{{ range(10**9) | length }} {{ range(10**9)[5] }} {{ itertools.count() | select('odd') | first }}",
        "{{ ', '.join(['a', 'b']) }} {{ dict(a=1) }} {{ range(3) | reverse | list }} {{ 'a b'.split() }}",
        "{% for a in 'ab' if a != 'a' %}{{ loop.length }}{{ a }}{% else %}none{% endfor %}",
        "{% for a in array %}{{ loop.revindex }}{% endfor %}{% for a in [] %}{% else %}none{% endfor %}",
        "{% for a in [[1], 2] recursive %}{{ loop(a) if a is iterable else a }}{% endfor %}",
        "{% macro m(a) %}<{{ a }}{{ caller() }}>{% endmacro %}{% call m(1) %}in{% endcall %}",
        "{% filter upper | center(5) %}a{% endfilter %}{% set x | list %}ab{% endset %}{{ x }}",
    ],
)
def test_the_checks_change_no_result(source):
    variables = VARIABLES | {"array": np.arange(1, 3)}
    assert render(source, variables) == jinja2.Template(source).render(variables)
