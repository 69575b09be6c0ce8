"""A reply is marked when a variable, a file, a default, a tool or another reply that it read has changed above it."""

import gc
import weakref

import pytest
from support.front_end import Page, asked

TABLE = 'import pandas as pd\ndf = pd.DataFrame({"text": ["a", "b"] * 3, "label": list("aabbab"), "id": range(6)})'
SWEEP = '%%chat --each df --expect "reply.text == label" -o runs\n{{ text }}'


def ran(notebook, **sources):
    page = Page(notebook, **sources)
    page.run_all()
    settle(page)
    assert page.stale() == ""
    return page


def settle(page):
    page.stale()
    page.report()


def test_the_nearest_cell_above_counts_and_an_equal_value_takes_the_mark_away(notebook):
    page = ran(
        notebook, i='c = "Italy"', A="%%chat a\n{{ c }}", f='c = "France"', B="%%chat b\n{{ c }}", C="%%chat a\nC"
    )
    page.change("i", 'c = "Spain"')
    assert (page.stale(), page.mark("A")) == ("AC", "`c` has changed. Run the cell again.")
    assert page.mark("C").startswith('this continues cell 2 ("{{ c }}"), which is stale because of `c`.')
    page.change("i", 'c = "It" + "aly"')
    assert page.stale() == ""
    page.change("f", 'c = "Peru"')
    assert page.stale() == "B"


def test_a_reply_that_used_the_value_of_another_cell_says_which(notebook):
    page = ran(notebook, i='c = "Italy"', A="%%chat\n{{ c }}", f='c = "France"')
    page.run("A")
    assert page.mark("A").startswith('this used `c` from cell 3 ("c = "France""), but above it cell 1')
    page.run("i", "A")
    assert page.stale() == ""
    page.delete("i")
    assert "`c` from the deleted cell" in page.mark("A") and "no cell above it sets that" in page.mark("A")
    page.put("i", 0)
    assert page.stale() == ""


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("between", ["print(len(items))", "items.sort()", "items[0] = items[0]"])
def test_a_cell_that_only_looks_at_a_value_or_changes_it_the_same_way_again_hides_nothing(notebook, size, between):
    page = ran(notebook, p=f"items = list(range({size}))[::-1]", q=between, A="%%chat\n{{ items[:2] }}")
    page.run_all()
    page.run("q")
    assert page.stale() == ""
    page.change("p", f"items = list(range(1, {size}))[::-1]")
    assert page.stale() == ("A" if between.startswith("print") else "")
    page.run("q")
    assert page.stale() == "A"


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("v = [1]", "v.append(2)"),
        ("v = [1]; alias = v", "alias.append(2)"),
        ("v = {'a': [{1}]}", "v['a'][0].add(2)"),
        ("v = list(range(50_000))\ndef grow(): v.append(1)", "grow()"),
        ("import numpy as np; v = np.zeros(3)", "v.fill(1)"),
        ("import pandas as pd; v = pd.DataFrame({'a': ['x', None]})", "v.fillna('y', inplace=True)"),
        ("import pandas as pd; v = pd.Series([1, 2])", "v.index = [2, 1]"),
        ("import polars as pl; v = pl.DataFrame({'a': [1]})", "v.extend(v.clone())"),
        ("import dataclasses\n@dataclasses.dataclass(slots=True)\nclass P: x: int\nv = P(1)", "setattr(v, 'x', 2)"),
        ("import pydantic\nclass P(pydantic.BaseModel): x: int\nv = P(x=1)", "setattr(v, 'x', 2)"),
        ("import collections; v = collections.deque([1])", "v.append(1)"),
        ("import datetime; v = [datetime.date(2020, 1, 1)]", "v.insert(0, v.pop().replace(day=2))"),
        ("from PIL import Image; v = Image.new('RGB', (40, 40))", "v.putpixel((0, 0), (9, 9, 9))"),
    ],
)
def test_a_change_in_place_marks_only_the_replies_below_it(notebook, setup, change):
    page = ran(notebook, p=setup, A="%%chat a\n{{ [v][:1]|length }}", q="", B="%%chat b\n{{ [v][:1]|length }}")
    page.change("q", change)
    assert page.stale() == "B" and "`v`" in page.mark("B")
    page.run("p")
    page.change("q", "pass")
    assert page.stale() == ""


@pytest.mark.parametrize("table", [TABLE, TABLE + ".to_dict('records')"])
def test_a_sweep_is_marked_for_the_columns_that_it_used(notebook, table):
    def setting(column):
        return f"df['{column}'] = 'z'" if table == TABLE else f"for row in df: row['{column}'] = 'z'"

    page = ran(notebook, p=table, q="", S=SWEEP, r=setting("reply"))
    page.run("S")
    settle(page)
    assert page.stale() == ""
    page.run("p", "S")
    for column, mark in {"id": "", "new": "", "text": "the column `text`", "label": "the column `label`"}.items():
        page.run("p")
        page.change("q", setting(column))
        settle(page)
        assert page.mark("S") == (mark and f"{mark} of `df` has changed. Run the cell again.")


def test_a_column_that_only_a_checks_function_reads_counts_too(notebook):
    check = "def right(reply, row): return reply.text == row['label']"
    page = ran(notebook, p=TABLE, c=check, q="", S="%%chat --each df.head(4) --expect right\n{{ text }}")
    page.change("q", "df['label'] = 'z'")
    assert "the column `label`" in page.mark("S")
    page.change("q", "pass")
    page.run("p")
    page.change("c", check.replace("==", "!="))
    assert page.mark("S").startswith("`right` has changed")


def test_run_all_leaves_nothing_stale_whatever_later_cells_bind(notebook):
    sources = {
        "p": TABLE + "\ntext = 'outer'",
        "A": "%%chat\n{{ text }} {% for row in [1] %}{{ row }}{% endfor %}",
        "S": SWEEP,
        "l": "for text in 'xy': row = label = text\ndf['reply'] = [reply.text for reply in runs]",
        "c": "%config ChatMagics.temp = 0.5",
        "B": "%%chat\n{{ text }} {{ df }}",
        "d": "del df\n%config ChatMagics.temp = 0.0",
    }
    page = ran(notebook, z="%config ChatMagics.temp = 0.0", **sources)
    page.run_all()
    settle(page)
    assert page.stale() == ""


def test_an_included_file_counts_as_its_editor_or_the_cell_above_left_it(notebook, tmp_path):
    (notes := tmp_path / "notes.md").write_text("one")
    include = '\n{% include "notes.md" %}'
    page = ran(notebook, A=f"%%chat a{include}", w="%%writefile notes.md\ntwo", B=f"%%chat b{include}")
    page.change("w", "%%writefile notes.md\nthree")
    assert page.stale() == "B"
    page.delete("w")
    page.run_all()
    assert page.stale() == ""
    notes.write_text("four")
    page.report()
    assert page.stale() == "AB" and page.mark("A").startswith("the file `notes.md` has changed")


def test_a_default_marks_the_replies_that_it_applied_to_and_the_history_shows_what_was_sent(notebook):
    config = '%config ChatMagics.system = "Old"'
    page = ran(notebook, c=config, A="%%chat\nA", B="%%chat b --system Own\nB", H="%chat history")
    page.change("c", config.replace("Old", "New"))
    assert page.stale() == "A" and page.mark("A").startswith("the default `system` has changed")
    page.run("H")
    assert "system: Old" in page.text("H") and "It still has the old turn of cell 2" in page.text("H")
    page.change("c", "import mlx_notebook as mn; mn.configure(system='Old', max_tokens=5)")
    assert page.stale() == "AB" and "`max_tokens`" in page.mark("A")


def test_the_reader_of_a_reply_follows_it(notebook, engine):
    page = ran(notebook, A="%%chat a -o a\none", R="%%chat r\n{{ a }}", C="%%chat r\nC")
    page.run("A")
    assert page.stale() == ""
    page.edit("A", "%%chat a -o a\ntwo")
    assert page.stale() == "ARC" and page.mark("R").startswith('this read `a` from cell 1 ("two"), which is stale')
    engine.manual = True
    page.run("A")
    assert page.stale() == "RC" and page.mark("R").startswith("`a` has changed")
    engine.calls[-1].finish("one")
    assert page.stale() == ""


def test_a_judge_and_a_continuation_follow_their_sweep(notebook):
    followers = {"J": '%%chat --each runs --expect "reply.text"  -o j\n{{ previous }}', "T": "%%chat --then runs\nWhy?"}
    page = ran(notebook, p=TABLE, S=SWEEP, **followers)
    page.run("S")
    settle(page)
    assert page.stale() == ""
    page.change("S", SWEEP + "!")
    settle(page)
    assert page.stale() == "JT" and page.mark("T").startswith("`runs` has changed")


def test_a_column_that_only_a_judge_reads_marks_its_sweep_too(notebook):
    page = ran(notebook, p=TABLE, q="", S=SWEEP, J="%%chat --each runs\n{{ id }} {{ previous }}")
    page.change("q", "df['id'] = 7")
    settle(page)
    assert page.stale() == "SJ" and "the column `id`" in page.mark("S")


def test_a_file_that_only_a_late_row_includes_marks_the_sweep(notebook, engine, tmp_path):
    (tmp_path / "last.txt").write_text("old")
    late = "%%chat --each n=range(1100) --wait\n{{ n }}{% if n == 1099 %}{% include 'last.txt' %}{% endif %}"
    page = ran(notebook, q="", S=late)
    page.change("q", "open('last.txt', 'w').write('newer')")
    settle(page)
    assert "last.txt" in page.mark("S")


TOOLS = {
    "function": ("def tool(): return {}", "tool"),
    "default": ("def tool(n: int = {}): return n", "tool"),
    "docstring": ("def tool():\n    '{}'\n    return 0", "tool"),
    "helper": ("def helper(): return {}\ndef tool(): return helper()", "tool"),
    "constant": ("RATE = [{}]\ndef helper(): return RATE\ndef tool(): return helper()", "tool"),
    "cached": ("import functools\n@functools.cache\ndef tool(): return {}", "tool"),
    "closure": ("def make(n):\n    def tool(): return n\n    return tool\ntool = make({})", "tool"),
    "partial": ("import functools\ndef base(n: int): return n\ntool = functools.partial(base, {})", "tool"),
    "method": ("class Shop:\n    def tool(self): self.n = 1; return {}\nshop = Shop()", "shop.tool"),
}


@pytest.mark.parametrize(("code", "tool"), TOOLS.values(), ids=TOOLS)
def test_a_redefined_tool_marks_the_cell_that_gave_it_and_the_turns_after(notebook, code, tool):
    page = ran(notebook, p=code.format(1), A=f"%%chat --tool {tool}\nCALL tool {{}}", B="%%chat\nB")
    page.run("A", "B")
    page.change("p", "# A comment moves every line.\n" + code.format(1))
    assert page.stale() == ""
    page.change("p", code.format(2))
    assert page.stale() == "AB" and "changed" in page.mark("A")


def test_the_state_of_a_tool_or_a_check_marks_only_a_reply_that_reads_it_as_data(notebook):
    code = "cart, count = [], 0\ndef add(item: str):\n    global count\n    count += 1\n    cart.append(item)"
    call = '%%chat a --tool add\nCALL add {"item": "tea"}'
    sweep = '%%chat s --each x=[1,2] --expect "add(reply.text) or True"\n{{ x }}'
    page = ran(notebook, p=code, A=call, B="%%chat b\n{{ cart }}", o="pass")
    page.run("A")
    assert page.stale() == "B"
    page.edit("B", sweep)
    for _ in range(2):
        page.run("B")
        settle(page)
        page.run("o")
    assert page.stale() == "" and len(notebook.shell.user_ns["cart"]) == 6


@pytest.mark.parametrize("change", ["x: str", "x: int = pydantic.Field(description='New')"])
def test_a_schema_follows_the_classes_inside_it(notebook, change):
    code = "import pydantic\nclass Inner(pydantic.BaseModel): {}\nclass Outer(pydantic.BaseModel): all: list[Inner]"
    page = ran(notebook, p=code.format("x: int"), A='%%chat --schema Outer\n{"all": []}')
    page.run("p")
    assert page.stale() == ""
    page.change("p", code.format(change))
    assert page.mark("A").startswith("`Outer` has changed")


def test_tracking_runs_no_code_of_the_users_reads_no_iterator_and_keeps_no_value(notebook):
    code = """
calls = []
class Spy:
    def __getattribute__(self, name): calls.append(name); return object.__getattribute__(self, name)
    def __repr__(self): calls.append("repr"); return ""
    def __eq__(self, other): calls.append("eq")
    def __len__(self): calls.append("len"); return 1
    def __iter__(self): calls.append("iter"); return iter([])
    def __reduce_ex__(self, protocol): calls.append("reduce")
class Rows(list):
    __iter__ = Spy.__iter__
v = {"spy": Spy(), "rows": Rows([1]), "stream": (n for n in range(3))}
v["self"] = v
import types, weakref
class Mapping(dict):
    __iter__ = Spy.__iter__
v["views"] = types.MappingProxyType(Mapping(a=1)), weakref.proxy(v["spy"])
"""
    page = ran(notebook, p=code, A="%%chat\n{{ v|length }}", q="len(v)")
    variables = notebook.shell.user_ns
    assert variables["calls"] == [] and list(variables["v"]["stream"]) == [0, 1, 2]
    spy = weakref.ref(variables["v"]["spy"])
    page.run("p")
    gc.collect()
    assert spy() is None and page.stale() == "A"  # What is in the new iterator cannot be known.


@pytest.mark.parametrize(
    ("before", "after", "body"),
    [
        ("import json", "import re, json", "{{ json.dumps(1) }}"),
        ("try: import json\nexcept OSError: pass", "try: import json, re\nexcept OSError: pass", "{{ json.dumps(1) }}"),
        ("for n in [1]: pass", "for n in [0, 1]: pass", "{{ n }}"),
        (LOGGER := "import logging\nlog = logging.getLogger('x')", LOGGER, "{{ log.name }}"),
        ("n = 1", "n = 1; globals()[0] = 1", "{{ n }}"),
        (PEERS := "class P: pass\nv = [P() for _ in range(12)]\nfor p in v: p.peers = v[:]", PEERS, "{{ v|length }}"),
    ],
)
def test_a_cell_that_leaves_the_same_value_again_marks_nothing(notebook, before, after, body):
    page = ran(notebook, p=before, A=f"%%chat\n{body}")
    page.change("p", after)
    notebook.shell.user_ns.pop(0, None)
    assert page.stale() == ""


@pytest.mark.parametrize(
    ("code", "between", "cell"),
    [
        ("c = {}", "%%writefile x.py\nc = 1", "%%chat\n{{ c }}"),
        ("import collections\nclass D(collections.deque): pass\nv = D([{}])", "", "%%chat\n{{ v[0] }}"),
        ("import pathlib; p = pathlib.Path('f'); p.write_text('{}')", "", "%%chat\n{{ p.read_text() }}"),
        (TABLE + "\ndf['id'] = [None] * {} + [1] * (6 - {})", "", "%%chat --each df[df.text>''].dropna()\n{{ text }}"),
        (
            "import sys; sys.modules.pop('own', 0); open('own.py', 'w').write('K = \"k\" * {}\\ndef f(): return K' + ' ' * {})"
            "\nsys.path.insert(0, '.'); from own import f; del sys.path[0]",
            "",
            "%%chat --tool f\nHi",
        ),
    ],
    ids=["not Python between", "subclass of a C type", "path", "every column matters", "imported constant"],
)
def test_less_plain_changes_are_seen_too(notebook, code, between, cell):
    page = ran(notebook, p=code.replace("{}", "1"), q=between, A=cell)
    page.change("p", code.replace("{}", "2"))
    assert page.stale() == "A"


def test_a_variable_that_a_tool_made_can_be_read_by_a_check(notebook):
    code = "def keep(x: str):\n    global note\n    note = x"
    ran(notebook, p=code, A='%%chat --tool keep\nCALL keep {"x": "a"}', S='%%chat s --expect "reply.text == note"\na')


def test_an_unchanged_load_leaves_the_replies_below(notebook, tmp_path):
    (file := tmp_path / "s.json").write_text('[{"role": "user", "content": "L"}]')
    page = ran(notebook, L="%chat load default s.json", A="%%chat\nA", B="%%chat\nB")
    page.run("L")
    assert (page.stale(), asked()) == ("", "LAB")
    file.write_text('[{"role": "user", "content": "M"}]')
    page.run("L")
    assert page.stale() == "AB"


def test_without_the_extension_marks_still_appear(notebook):
    def run(cell, source):
        request = {"content": {"allow_stdin": True}}
        assert notebook.attempt(source, cell, request) is None

    run("first", "pass")
    run("p", 'c = "Italy"')
    run("A", "%%chat\n{{ c }}")
    run("p", 'c = "France"')
    assert "`c` has changed" in notebook.text("A")
    run("added above", 'd = "Peru"')
    run("A", "%%chat\n{{ c }} {{ d }}")
    assert "Stale" not in notebook.text("A")


def test_colab_blocks_and_still_gets_marks(notebook, engine, monkeypatch):
    monkeypatch.setattr(type(notebook.shell), "__module__", "google.colab._shell")
    engine.pause = 0.01
    page = Page(notebook, p="c = 1", A="%%chat\none {{ c }}")
    page.run_all()
    assert notebook.text("A").endswith("one 1")
    page.change("p", "c = 2")
    assert page.stale() == "A"


def test_a_templated_cell_holds_what_it_sent_outside_what_nbval_compares(notebook):
    sources = {"A": '%%chat --system "S {{ c }}" --max-tokens 1\nSay {{ c }}', "B": "%%chat\nPlain"}
    page = ran(notebook, p='c = "<b>$1 $2"', **sources, S="%%chat --each x=[7,8]\n{{ x }} {{ c }}")
    html = notebook.text("A", "text/html")
    assert "Say &lt;b&gt;$1 $2" in html and "S &lt;b&gt;" in html and "<b>" not in page.text("A")
    assert "as sent" not in notebook.text("B", "text/html") and "7 &lt;b&gt;" in notebook.text("S", "text/html")


def test_run_stale_cells_goes_from_the_top_and_stops_where_the_kernel_holds_another_value(notebook):
    sources = {"i": 'c = "Italy"', "A": "%%chat\n{{ c }}", "K": "%%chat k\nK", "f": 'c = "France"'}
    page = ran(notebook, **sources, B="%%chat\n{{ c }}")
    page.change("i", 'c = "Spain"')
    ran_cells, obstacle = page.run_stale()
    assert ran_cells == "A" and obstacle.endswith('from cell 1 ("c = "Spain""). Run cell 4 ("c = "France"") first.')
    page.run("f")
    assert page.run_stale() == ("B", None) and (page.stale(), asked()) == ("", "SpainFrance")
