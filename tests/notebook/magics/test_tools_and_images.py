"""Tools and images in %%chat cells."""

import os
import signal
import threading

import pytest
from PIL import Image
from support.front_end import Page

import mlx_notebook as mn
from mlx_notebook.notebook.views.pump import pump
from mlx_notebook.output_comparison import comparable

DEFINE = """
import asyncio, threading
stock, threads = {"tea": 3}, []
def count(item: str):
    threads.append(threading.current_thread())
    print("counting", item)
    return stock[item]
async def later():
    await asyncio.sleep(0)
    return "<img src=x onerror=alert(1)></details>"
"""
COUNT = 'CALL count {"item": "tea"}'


@pytest.mark.parametrize("audience", ["live", "headless", "terminal"])
@pytest.mark.parametrize("flags", ["", "--each n=[1,2]"])
def test_a_cell_blocks_and_runs_its_tools_on_its_own_thread(notebook, engine, capsys, audience, flags):
    notebook.run(DEFINE)
    engine.pause, cell = 0.001, f"%%chat --tool count {flags} -o out\n{COUNT}"
    if audience == "terminal":
        del notebook.shell.kernel
    {"live": lambda cell: Page(notebook, a=cell).run("a"), "headless": notebook.run_headless, "terminal": notebook.run}[
        audience
    ](cell)
    pump.close()
    names, printed = notebook.shell.user_ns, capsys.readouterr()
    assert names["out"].done and names["threads"] == [threading.main_thread()] * (2 if flags else 1)
    assert "counting tea" in printed.out
    assert '[Call] count(item="tea")\n[Result] 3' in notebook.text("a") + notebook.text() + printed.err


def test_the_output_has_each_call_in_its_place_as_text(notebook):
    notebook.run(DEFINE)
    text = notebook.run_headless(
        '%%chat --tool {{ count }} --tool [later]\nLooking.\nCALL count {"item": "rum"}\nCALL later {}'
    )
    assert text.splitlines()[:6] == [
        "default · turn 1 · scripted · tools: count, later",
        "Looking.",
        '[Call] count(item="rum")',
        "[Result] Error: KeyError: 'rum'",
        "[Call] later()",
        "[Result] <img src=x onerror=alert(1)></details>",
    ]
    html = notebook.text(kind="text/html")
    assert "<img" not in html and html.count("<details") == html.count("</details>") == 2
    assert "Ran out of steps" in notebook.run_headless(f"%%chat --max-steps 1\n{COUNT}\nAGAIN")
    assert 'assistant: [Call] count(item="tea")\ntool: 3' in notebook.run("%chat history")
    assert "Step 2, the turn's last" in notebook.run("%chat inspect")


@pytest.mark.parametrize(
    "definition",
    ["def nap(): signal_soon(); time.sleep(20)", "async def nap(): signal_soon(); await asyncio.sleep(20)"],
)
def test_an_interrupt_during_a_tool_cancels_the_turn(notebook, engine, definition):
    notebook.shell.user_ns["signal_soon"] = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start
    notebook.run(f"import asyncio, time\n{definition}")
    error = notebook.attempt("%%chat --tool nap -o out\nCALL nap {}", "a")
    assert isinstance(error, KeyboardInterrupt) and notebook.shell.user_ns["out"].finish_reason == "cancelled"
    assert mn.sessions["default"].messages == [] and len(engine.calls) == 1


def test_a_rerun_runs_the_tools_again_and_only_a_changed_result_makes_replies_stale(notebook, engine):
    notebook.run(DEFINE)
    page = Page(notebook, a=f"%%chat --tool count\n{COUNT}", b="%%chat\nThanks")
    page.run("a", "b", "a")
    assert (len(notebook.shell.user_ns["threads"]), len(engine.calls), page.stale()) == (2, 3, "")
    assert len(mn.sessions["default"].messages) == 6
    notebook.run("stock['tea'] = 2")
    page.run("a")
    assert (len(engine.calls), page.stale(), mn.sessions["default"].messages[-1]["content"]) == (4, "b", "2")


@pytest.mark.parametrize("flags", ["", "--each tool=[count,None]"])
def test_nbval_compares_a_cell_whichever_side_of_the_reply_its_tools_display_on(notebook, flags):
    notebook.run("from IPython.display import display\ndef count(item): display(item)\ntool = count")
    cell, runs = f"%%chat --once --tool tool {flags}\n{COUNT}", []
    for cell_id in ("a", None):
        Page(notebook, a=cell).run("a") if cell_id else notebook.run_headless(cell)
        pump.close()
        runs.append([output | {"output_type": "display_data"} for output in notebook.outputs[cell_id]])
    assert [run[0]["data"]["text/plain"] == "'tea'" for run in runs] == [False, True]
    live, headless = ([output["data"] for output in run] for run in comparable(*runs))
    assert live == headless


def test_a_tool_that_raises_shows_its_traceback_to_the_user_alone(notebook, engine):
    notebook.run(DEFINE)
    text = notebook.run('%%chat --tool count\nCALL count {"item": "milk"}')
    assert "in count\n    return stock[item]\nKeyError" in notebook.text(kind="text/html")
    assert "stock[item]" not in text and engine.calls[-1].contents[-1] == "Error: KeyError: 'milk'"


def test_a_turn_whose_first_step_is_reused_has_no_rate(notebook, engine):
    page = Page(
        notebook,
        a=DEFINE + "stock['tea'] = 'a b c'",
        b=f"%%chat --tool count -o reply\nOne moment now.\n{COUNT}",
        c="stock['tea'] = 'd e f'",
    )
    engine.pause = 0.002
    page.run_all()
    assert notebook.shell.user_ns["reply"].timing.tokens_per_second
    page.run("b")
    assert len(engine.calls) == 3 and notebook.shell.user_ns["reply"].timing.tokens_per_second is None


def test_a_reply_says_that_it_lacks_the_tools_of_a_cell_that_has_not_run(notebook):
    page = Page(notebook, a="%%chat --tool count\nA", b="%%chat\nB")
    page.run("b")
    assert "and its tools" in page.text("b")


def test_load_says_that_a_file_holds_no_tools(notebook):
    notebook.run(DEFINE)
    notebook.run(f"%%chat --tool count\n{COUNT}")
    assert "saved with the tools count" in notebook.run("%chat save default a.json\n%chat load other a.json")


@pytest.mark.parametrize(
    "flag", ["red", "{{ red }}", "[red]", "red.png", '"my red"', "name", "{{ name }}", "Path('red.png')"]
)
def test_the_flag_takes_an_image_or_a_file(notebook, engine, flag):
    for name in ("red.png", "my red"):
        Image.new("RGB", (6, 4), "red").save(name, "PNG")
    notebook.run("from pathlib import Path; from PIL import Image; name = 'my red'; red = Image.open(name)")
    text = notebook.run_headless(f"%%chat --image {flag}\nIs this {{{{ red }}}} the same?")
    assert engine.calls[0].request.messages[0].shown == "[image, 6 × 4]Is this [image, 6 × 4] the same?"
    assert text.count("[image, 6 × 4]") == notebook.text(kind="text/html").count('<img src="data:image/jpeg') == 2


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("--image cat.jpg\nQ", "Cannot read the image 'cat.jpg'"),
        ("--image rde\nQ", "Did you mean red?"),
        ("--image {{ 'r' ~ 'ed' }}\nQ", "Cannot read the image 'red'"),
        ("--tool {{ 'count' }}\nQ", "Python functions"),
        ("--image []\nQ", "an empty list"),
        ("--role system\n{{ red }}", "Only a user's message"),
        ("--role assistant --image red\nA", "Only a user's message"),
        ("--tool count('tea')\nQ", "no parentheses"),
    ],
)
def test_a_mistake_is_named(notebook, cell, words):
    notebook.run(DEFINE + "from PIL import Image; red = Image.new('RGB', (6, 4))")
    assert words in str(notebook.attempt(f"%%chat {cell}"))
