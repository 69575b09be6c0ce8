"""Marks for changed inputs, Run stale cells and Stop, in a real page on the scripted engine."""

import pytest
from playwright.sync_api import expect
from support.kernels import failed_cells, nbval, scripted_setup

from browser.test_editing import LONG, do, reload, restart, stale

pytestmark = pytest.mark.also_in_notebook_7


def test_a_changed_variable_or_file_marks_replies_and_run_stale_cells_renews_them(lab):
    (notes := lab.folder / "notes.md").write_text("tea")
    chats = "%%chat\nIn {{ c }}", 'c = "France"', "%%chat\nAnd {{ c }}", '%%chat n\n{% include "notes.md" %}'
    path = lab.create("inputs.ipynb", scripted_setup(0.01), 'c = "Italy"', *chats)
    lab.run_all()
    lab.final(5)
    lab.run(1, 'c = "Spain"')
    expect(stale(lab)).to_have_text(["In Italy", "And France"])
    notes.write_text("milk")
    lab.page.evaluate("window.dispatchEvent(new Event('focus'))")
    expect(lab.output(5)).to_contain_text("the file notes.md has changed")

    lab.output(5).get_by_role("button", name="Run stale cells").click()
    expect(lab.page.get_by_text("The kernel holds `c` from cell 2")).to_contain_text("Run cell 4")
    expect(stale(lab)).to_have_text(["And France", "tea"])
    lab.save()
    assert failed_cells(nbval(path)) == {4, 5}
    lab.run(3)
    lab.command("mlx-notebook:run-stale-cells")
    expect(lab.final(5).locator(".mlxn-answer")).to_have_text("milk")
    expect(stale(lab)).to_have_count(0)
    lab.final(2).get_by_text("Message as sent").click()
    expect(lab.final(2).locator(".mlxn-sent")).to_contain_text("In Spain")

    restart(lab)
    lab.run(0)
    lab.run(1, 'c = "Peru"')
    expect(stale(lab)).to_have_text(["In Spain", "And France"])


@pytest.mark.parametrize("cells", [[LONG.replace("%%chat", "%%chat --tool f")], [LONG, "%chat history"]], ids=len)
def test_stop_and_one_interrupt_work_while_a_cell_waits(lab, cells):
    lab.create(f"busy{len(cells)}.ipynb", scripted_setup(0.05) + "\ndef f(): pass", *cells, "print('free')")
    lab.run_all()
    expect(lab.live(1)).to_contain_text("w9 ")
    lab.live(1).get_by_role("button", name="Stop").click()
    expect(lab.final(1)).to_contain_text("Stopped")
    expect(lab.output(len(cells) + 1)).to_have_text("free")

    lab.run_all()
    expect(lab.live(1)).to_contain_text("w9 ")
    lab.command("notebook:interrupt-kernel")
    expect(lab.final(1)).to_contain_text("Stopped")
    expect(lab.output(len(cells)).locator("[data-mime-type$='stderr']")).to_have_text("KeyboardInterrupt: Stopped.")


def test_a_reload_finds_a_streaming_cell_that_was_moved_even_if_its_widget_is_not_restored(lab):
    forget = "from ipywidgets.widgets.widget import _instances; kept = dict(_instances); _instances.clear()"
    path = lab.create("moved.ipynb", scripted_setup(0.05), forget, LONG)
    lab.run_all()
    expect(lab.live(2)).to_contain_text("w9 ")
    lab.run(1)
    do(lab, 2, "delete-cell")
    do(lab, 1, "undo-cell-action")
    do(lab, 2, "move-cell-up")
    lab.save()
    reload(lab, path)
    expect(lab.live(1)).to_contain_text("w9 ")
