"""Editing a conversation in JupyterLab, with its own commands, on the scripted engine."""

import nbformat
import pytest
from playwright.sync_api import expect
from support.kernels import nbval, scripted_setup
from support.lab import NOTEBOOK

expect.set_options(timeout=30_000)

SHOW = "print(*[m['content'] for m in __import__('mlx_notebook').sessions['default'].messages][::2])"
CHATS = ["%%chat\nA", "%%chat\nB", "%%chat\nC"]
LONG = "%%chat\n" + " ".join(f"w{number}" for number in range(3000))


def stale(lab):
    return lab.page.locator(".jp-Notebook .mlxn-stale .mlxn-answer")


def saved_texts(lab, path):
    lab.save()
    cells = nbformat.read(path, 4).cells
    return ["".join(output.get("data", {}).get("text/plain", "") for output in cell.outputs) for cell in cells]


def do(lab, index, command):
    lab.select(index)
    # JupyterLab joins actions that come within half a second into one, which a single undo would take back.
    lab.page.evaluate(f"() => {NOTEBOOK}.model.sharedModel.undoManager.stopCapturing()")
    lab.page.evaluate("name => jupyterapp.commands.execute(name).then(() => {})", f"notebook:{command}")


def expect_history(lab, text):
    last = lab.page.evaluate(f"{NOTEBOOK}.content.widgets.length") - 1
    lab.run(last)
    expect(lab.output(last)).to_have_text(text)


def reload(lab, path):
    lab.page.reload()
    lab.wait_for_kernel(path.name)


def restart(lab):
    lab.page.evaluate(f"() => {NOTEBOOK}.sessionContext.restartKernel()")


def run_notebook(lab, name, *more):
    path = lab.create(name, scripted_setup(0.01), *CHATS, *more, SHOW)
    lab.run_all()
    lab.final(3)
    return path


@pytest.mark.also_in_notebook_7
def test_insert_move_delete_and_paste(lab):
    path = run_notebook(lab, "editing.ipynb")
    do(lab, 1, "insert-cell-below")
    lab.run(2, "%%chat\nX")
    expect(stale(lab)).to_have_text(["B", "C"])
    lab.run(3)
    lab.run(4)
    expect_history(lab, "A X B C")

    do(lab, 4, "move-cell-up")
    expect(stale(lab)).to_have_text(["C"])
    lab.run_all()
    expect(lab.output(5)).to_have_text("A X C B")
    expect(stale(lab)).to_have_count(0)

    for away, back in (("delete-cell", "undo-cell-action"), ("cut-cell", "paste-cell-above")):
        do(lab, 3, away)
        expect(stale(lab)).to_have_text(["B"])
        do(lab, 3, back)
        expect(stale(lab)).to_have_count(0)
        lab.run(4)
        expect_history(lab, "A X C B")
    lab.save()
    assert nbval(path).returncode == 0


@pytest.mark.also_in_notebook_7
def test_marks_reach_the_file_after_a_reload_and_after_a_restart(lab):
    path = run_notebook(lab, "reloaded.ipynb")
    lab.save()
    reload(lab, path)
    lab.run(1, "%%chat\na")
    expect(stale(lab)).to_have_text(["B", "C"])
    assert ["Stale" in text for text in saved_texts(lab, path)[1:4]] == [False, True, True]

    lab.run_all()
    expect(lab.output(4)).to_have_text("a B C")
    lab.final(3)
    before = saved_texts(lab, path)
    restart(lab)
    lab.run(0)
    lab.run(1, CHATS[0])
    expect(stale(lab)).to_have_text(["B", "C"])
    lab.run(1, "%%chat\na")
    expect(stale(lab)).to_have_count(0)
    assert saved_texts(lab, path) == before


def test_replies_that_a_command_drops_are_marked_and_still_pass_nbval(lab):
    path = run_notebook(lab, "dropped.ipynb", "%chat undo", "%chat status")
    expect(stale(lab)).to_have_text(["C"])
    expect(lab.output(4)).to_contain_text("Dropped 1 turn. default now has 2 turns. This holds only while this cell")
    expect(lab.output(6)).to_have_text("A B")
    assert "Stale" in saved_texts(lab, path)[3] and nbval(path).returncode == 0


def test_a_stop_is_named_a_failure_refuses_and_an_interrupt_stops(lab):
    with_system = LONG.replace("%%chat", "%%chat --system S")
    lab.create("stopped.ipynb", scripted_setup(0.02), with_system, CHATS[1])
    lab.run(0)
    lab.run(1)
    lab.live(1).get_by_role("button", name="Stop").click()
    expect(lab.final(1)).to_contain_text("Stopped")
    lab.run(2)
    expect(lab.output(2).locator(".mlxn-notice")).to_contain_text("which was stopped, and its system prompt")

    lab.run(1, "%%chat\nslow to FAIL")
    lab.run(2)
    expect(lab.final(2)).to_contain_text("Refused, only because default turn 1 failed above, in cell 2")

    lab.run(1, LONG)
    expect(lab.live(1)).to_contain_text("w30 ")
    lab.command("notebook:interrupt-kernel")
    expect(lab.final(1)).to_contain_text("Stopped: the kernel was interrupted")


@pytest.mark.parametrize("how", ["restart", "crash"])
def test_a_reply_keeps_its_text_when_the_kernel_goes(lab, how):
    path = lab.create(f"{how}.ipynb", scripted_setup(0.02), LONG, "")
    lab.run_all()
    expect(lab.live(1)).to_contain_text("w30 ")
    restart(lab) if how == "restart" else lab.run(2, "import os; os._exit(1)")
    if how == "crash":
        lab.page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(lab.final(1)).to_contain_text("kernel has gone")
    assert "w29 w30" in saved_texts(lab, path)[1] and lab.output(1).get_by_role("button", name="Stop").count() == 0


@pytest.mark.parametrize("saved_while_streaming", [True, False])
def test_a_reply_that_finishes_after_a_reload_reaches_the_file(lab, saved_while_streaming):
    setup = scripted_setup() + "\nengine.manual = True"
    finish = "engine.calls[0].finish(' half')"
    path = lab.create(
        f"streaming{saved_while_streaming}.ipynb", setup, CHATS[0], "engine.calls[0].say('first')", finish
    )
    for index in range(3):
        lab.run(index)
    expect(lab.live(1)).to_contain_text("first")
    if saved_while_streaming:
        lab.save()
    reload(lab, path)
    expect(lab.live(1)).to_contain_text("first")
    lab.run(3)
    expect(lab.final(1)).to_contain_text("first half")
    assert saved_texts(lab, path)[1] == "default · turn 1 · scripted\nfirst half"


def test_a_notebook_that_never_mentions_us_is_left_alone(lab):
    is_wrapped = f"Object.hasOwn({NOTEBOOK}.sessionContext.session.kernel, 'requestExecute')"
    lab.create("other.ipynb", "print(list(get_ipython().kernel.get_parent()['metadata']))")
    lab.run(0)
    expect(lab.output(0)).to_contain_text("cellId")
    assert "mlx_notebook" not in lab.output(0).inner_text() and not lab.page.evaluate(is_wrapped)
    lab.run(0, "print(list(get_ipython().kernel.get_parent()['metadata']))  # %load_ext mlx_notebook")
    expect(lab.output(0)).to_contain_text("mlx_notebook")
    assert lab.page.evaluate(is_wrapped)
