"""A sweep's views in JupyterLab, on the scripted engine."""

import re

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
    finish = "for call in engine.calls[:40]: call.finish(call.contents[-1])"
    lab.create("sweep.ipynb", MANUAL + "\nrows = [{'n': n} for n in range(30)]", sweep, finish)
    lab.run_all()
    live, rows = lab.live(1), lab.output(1).locator("tbody tr")
    expect(live).to_contain_text(re.compile(r"40 of 60 rows · about \d+ s left"))
    expect(live.locator(".mlxn-bar")).to_have_count(2)
    expect(live).to_contain_text("100% passed (30 of 30; 95% interval 89% to 100%)")
    expect(rows.first).to_have_text("31b<i>b1fail")
    for _ in range(2):
        live.get_by_role("button", name="n", exact=True).click()
    expect(rows.first).to_have_text("5829a<i>a29pass")
    live.get_by_label("Failures only").check()
    expect(rows).to_have_count(5)
    live.get_by_role("button", name="Stop").click()
    expect(lab.final(1)).to_contain_text("This covers 10 of 30 rows")
    expect(lab.final(1)).to_contain_text("p=b fixed 0 rows and broke 5 of 10")
    lab.final(1).get_by_label("Failures only").uncheck()
    expect(rows.filter(has_text="stopped")).to_have_count(20)
    expect(rows).to_have_count(60)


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


def test_the_page_keeps_every_row_of_a_sweep_that_blocked_run_all(lab):
    lab.create("blocked.ipynb", scripted_setup(0.7), "%%chat --each n=range(140) --wait\n{{ n }}", "print('next')")
    lab.run_all()
    expect(lab.output(2)).to_have_text("next")
    lab.run(2, "print('later')")  # By its end, the kernel has answered the reports that queued behind the sweep.
    expect(lab.output(2)).to_have_text("later")
    expect(lab.final(1).locator("tbody tr")).to_have_count(140, timeout=3000)
