"""A sweep's views in JupyterLab, on the scripted engine."""

import re
import shutil

import nbformat
from playwright.sync_api import expect
from support.kernels import scripted_setup

expect.set_options(timeout=30_000)

MANUAL = scripted_setup() + "\nengine.manual = True"
MESSY = """
import pandas as pd
story = "<img src=x onerror='window.ran = 1'> costs $5 or $10. " * 9
link = "https://example.invalid/" + "a1b2" * 60
table = pd.DataFrame({"Ticket Text": [f"{story}END {n}" for n in range(6)], "link": link, "n": range(6)})
table.index = pd.Index([f"T-{n}" for n in range(6)], name="ticket id")
"""


def opens_whole(view):
    """Check that the failure is first, that its reply opens, and that no cell pushes a column out of sight."""
    first = view.locator("tbody tr").first
    expect(first).to_contain_text(re.compile("T-4.*failIt is 4"))
    reply = first.locator("details").nth(2)
    expect(reply.locator("div")).to_be_hidden()
    reply.locator("summary").click()
    expect(reply.locator("div")).to_be_visible()
    expect(reply.locator("div")).to_have_text(re.compile(r"^(<img src=x .*?\$10\. ){9}END 4 https://\S{256}$"))
    assert view.locator("table").evaluate("(table) => table.offsetWidth <= table.parentNode.clientWidth")
    assert view.locator("img, a, mjx-container").count() == 0
    reply.locator("summary").click()


def test_any_cell_opens_running_finished_and_reopened_without_trust(lab):
    sweep = """%%chat --each table --expect "(n != 4, f'It is {n}')"\n{{ row["Ticket Text"] }} {{ link }}"""
    finish = "for call in engine.calls[{}]: call.finish(call.contents[-1])"
    path = lab.create("messy.ipynb", MANUAL + MESSY, sweep, finish.format(":5"), finish.format("5:"))
    for index in (0, 1, 2):
        lab.run(index)
    expect(lab.live(1).locator("tbody tr")).to_have_count(5)
    opens_whole(lab.live(1))
    lab.run(3)
    expect(lab.final(1).get_by_label("Failures only")).to_be_visible()
    opens_whole(lab.final(1))
    lab.save()
    # A notebook that has been changed outside JupyterLab has lost its signature, and so its trust.
    notebook = nbformat.read(path, 4)
    notebook.cells[0].source += "# From someone else"
    nbformat.write(notebook, lab.folder / "untrusted.ipynb")
    for name, styles in (("messy.ipynb", 1), ("untrusted.ipynb", 0)):
        lab.open(name)
        opens_whole(lab.final(1))
        assert lab.final(1).locator("style").count() == styles
    assert lab.page.evaluate("window.ran") is None


def test_a_sweeps_table_sorts_filters_and_keeps_finished_rows_when_stopped(lab):
    sweep = '%%chat --each rows --each p=["a", "b"] --expect "n % 2 == 0 or p == \'a\'"\n<i>{{ p }}{{ n }}'
    finish = "for call in engine.calls:\n    if int(call.contents[-1][4:]) < 20: call.finish(call.contents[-1])"
    lab.create("sweep.ipynb", MANUAL + "\nrows = [{'n': n} for n in range(30)]", sweep, finish)
    lab.run_all()
    live, rows = lab.live(1), lab.output(1).locator("tbody tr:visible")
    expect(live).to_contain_text(re.compile(r"40 of 60 rows · [\d.,]+ a second · about \d+ s left"))
    expect(live.locator(".mlxn-bar")).to_have_count(2)
    expect(live).to_contain_text("100% passed (20 of 20; 95% interval 84% to 100%)")
    expect(rows.first).to_have_text("31b<i>b1fail")
    for _ in range(2):
        live.get_by_role("button", name="n", exact=True).click()
    expect(rows.first).to_have_text("3819a<i>a19pass")
    live.get_by_label("Failures only").check()
    expect(rows).to_have_count(10)
    live.get_by_role("button", name="Stop").click()
    expect(lab.final(1)).to_contain_text("This covers 20 of 30 rows")
    expect(lab.final(1)).to_contain_text("p=b fixed 0 rows and broke 10 of 20")
    lab.final(1).get_by_label("Failures only").uncheck()
    lab.final(1).get_by_role("button", name="Next").click()
    expect(lab.final(1)).to_contain_text("Rows 51 to 60 of 60")
    expect(rows.first).to_contain_text("a<i>a4pass")


def test_a_few_variants_stream_side_by_side(lab):
    say = "for call in engine.calls: call.say(f'**{call.contents[-1]}**')"
    lab.create(
        "cards.ipynb",
        MANUAL,
        '%%chat --each v=["x", "y", "z"]\n{{ v }}',
        say,
        "for call in engine.calls: call.finish()",
    )
    for index in (0, 1, 2):
        lab.run(index)
    expect(lab.live(1).locator(".mlxn-card strong")).to_have_text(["x", "y", "z"])
    assert len({card.bounding_box()["y"] for card in lab.live(1).locator(".mlxn-card").all()}) == 1
    lab.run(3)
    expect(lab.final(1).locator(".mlxn-card strong")).to_have_text(["x", "y", "z"])


def sorts_downwards(view, first):
    for _ in range(2):
        view.get_by_role("button", name="n", exact=True).click()
    expect(view.locator("tbody tr:visible").first).to_contain_text(first)


def test_a_table_sorts_after_a_stale_mark_and_in_a_reopened_file_with_and_without_its_run(lab):
    sweep = "%%chat --each n=range(140) --wait\n{{ word }}{{ n }}"
    lab.create("paged.ipynb", scripted_setup(), "word = 'q'", sweep)
    lab.run_all()
    expect(lab.final(2)).to_contain_text("Rows 1 to 50 of 140")
    lab.run(1, "word = 'r'")
    expect(lab.output(2)).to_contain_text("Stale")
    sorts_downwards(lab.final(2), "q139")
    lab.save()
    shutil.copy(lab.folder / "paged.ipynb", lab.folder / "copy.ipynb")
    lab.open("copy.ipynb")
    sorts_downwards(lab.final(2), "q49")
    expect(lab.final(2)).to_contain_text("Only these rows are saved here")
    lab.run(0)
    lab.run(1, "print('loaded')")
    expect(lab.output(1)).to_have_text("loaded")
    lab.final(2).get_by_role("button", name="Show all rows").click()
    expect(lab.final(2).locator("tbody tr").first).to_contain_text("q139")


def test_after_a_crash_the_table_sorts_and_the_cell_carries_on(lab):
    setup = (
        f"{MANUAL}\nfrom mlx_notebook.protocol.backend import ModelIdentity\nengine.identity = ModelIdentity('', False)"
    )
    finish = "for call in engine.calls:\n    if int(call.contents[-1][5:]) < 6: call.echo(0)"
    lab.create(
        "killed.ipynb", setup, "%%chat --each n=range(9)\ncrash{{ n }}", finish, "import os; os.kill(os.getpid(), 9)"
    )
    for index in range(3):
        lab.run(index)
    expect(lab.live(1)).to_contain_text("6 of 9 rows")
    lab.run(3)
    lab.page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(lab.output(1)).to_contain_text("Run the cell again: the rows that had finished are kept.")
    sorts_downwards(lab.output(1), "crash5")
    lab.wait_for_kernel("killed.ipynb")
    for index in range(2):
        lab.run(index)
    expect(lab.live(1)).to_contain_text("6 of 9 rows · 6 reused")
