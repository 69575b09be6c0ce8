"""What nbval compares, with the plugin: a reply's content, and not its presentation."""

import copy

import nbformat
import pytest
from nbformat.v4 import new_output
from support.kernels import Kernel, failed_cells, nbval, run_module, scripted_setup, write_notebook

from mlx_notebook.output_comparison import comparable

SETUP = scripted_setup() + '\n%config ChatMagics.model = "m"'
LONG = "word " * 60


def ours(text, html="<p>markup</p>", **metadata):
    return new_output("display_data", {"text/plain": text, "text/html": html}, metadata={"mlx_notebook": metadata})


def unmarked(text, html):
    return new_output("display_data", {"text/plain": text, "text/html": html})


def printed(text):
    return new_output("stream", name="stdout", text=text)


def agree(running, saved):
    left, right = ([(each.get("data"), each.get("text")) for each in side] for side in comparable(running, saved))
    return left == right


def test_markup_is_ignored_only_in_this_packages_outputs():
    assert agree([ours("a", "<b>new</b>")], [ours("a")]) and not agree([ours("a")], [ours("b")])
    for html in ("<p>{}</p>", '<div class="mlxn mlxn-plain">{}</div>'):
        assert not agree([unmarked("a", html.format(1))], [unmarked("a", html.format(2))])


def test_an_output_that_is_not_compared_may_be_on_either_side_or_both():
    reply, one, other = ours("a"), ours("Saved.", compared=False), ours("Undone.", compared=False)
    assert agree([one, reply], [reply]) and agree([reply], [reply, one]) and agree([one], [other])
    assert not agree([one], [reply])


def test_a_sweeps_warning_is_dropped_but_no_other():
    warned = "/tmp/ipykernel_1/2.py:1: {}: The check gave text for 2 rows.\n  runs.pass_rate\n"
    assert agree([printed(warned.format("SweepWarning"))], [])
    assert not agree([printed(warned.format("UserWarning"))], [])


def test_an_aside_is_dropped_from_either_side_and_only_from_the_end():
    noted = ours("a\n[Note]", aside="\n[Note]")
    assert agree([noted], [ours("a")]) and agree([ours("a")], [noted])
    assert not agree([noted], [ours("b")])
    assert not agree([ours("a\n[Note]b", aside="\n[Note]")], [ours("ab")])


def test_the_warnings_above_a_sweep_or_a_comparison_are_dropped_but_not_a_reply_that_looks_like_one():
    for heading in ("s · turn 1 · sweep of 2 rows · m\n", ""):
        assert agree([ours(f"{heading}Warning: One.\nWarning: Two.\n50% passed")], [ours(f"{heading}50% passed")])
    assert not agree([ours("s · turn 1 · m\nWarning: Hot.\nMind it.")], [ours("s · turn 1 · m\nMind it.")])


def test_the_outputs_given_are_not_changed():
    outputs = [ours("a", aside="a"), printed("a")]
    before = copy.deepcopy(outputs)
    comparable(outputs, outputs)
    assert outputs == before


@pytest.mark.slow
def test_nbval_notices_a_change_anywhere_in_what_a_reply_shows(tmp_path):
    cells = {
        "reply": "%%chat a\n{{ word }}",
        "reasoning": "%%chat b\n{{ word }}|||answer",
        "reasoning in a transcript": "%chat history b",
        "the end of a card": f"%%chat c --each n=[1]\n{LONG}{{{{ word }}}}",
        "reasoning in a card": "%%chat d --each n=[1]\n{{ word }}|||answer",
        "white space in a table": "%%chat e --each n=range(5)\na{{ space }}b",
        "the user's own HTML": "from IPython.display import HTML\nHTML(word)",
    }
    unchanged = ["%%chat f\nThe same", "%%chat g\nAt {{ clock }} sharp"]
    variables = "word, space, clock = 'one', ' ', '10:15'"
    path = write_notebook(tmp_path / "n.ipynb", f"{SETUP}\n{variables}", *cells.values(), *unchanged)
    assert run_module("mlx_notebook", "refresh", path).returncode == 0
    notebook = nbformat.read(path, 4)
    notebook.cells[0].source = f"{SETUP}\nword, space, clock = 'two', '\\n', '11:45'"
    notebook.cells[-2].outputs[0].data["text/html"] = "<p>Markup from another version</p>"
    nbformat.write(notebook, path)
    (tmp_path / "sanitize.cfg").write_text("[clock]\nregex: \\d\\d:\\d\\d\nreplace: TIME\n")
    result = nbval(path, "--nbval-sanitize-with", "sanitize.cfg")
    assert failed_cells(result) == set(range(1, len(cells) + 1))
    # Under CI=true, the summary at the end repeats each failure in full.
    assert result.stdout.partition("short test summary")[0].count("Cell outputs differ\n") == len(cells)


@pytest.mark.slow
def test_nbval_fails_a_reply_saved_while_streaming_or_stopped_or_stale(tmp_path):
    sources = {name: f"%%chat {name}\nHello" for name in ("finished", "streaming", "stopped")}
    sources |= {"first": "%%chat stale\nFirst", "stale": "%%chat stale\nHello"}
    kernel = Kernel()

    def output_when(state, is_ready):
        """An output that a front end would have saved for that cell."""

        def is_wanted(message):
            text = message["content"].get("data", {}).get("text/plain", "")
            return "display_data" in message["msg_type"] and text.startswith(state) and is_ready(text)

        content = kernel.until(is_wanted, timeout=30)["content"]
        return new_output("display_data", content["data"], metadata=content["metadata"])

    try:
        kernel.run(f"{SETUP}\nengine.manual = True\nimport time")
        for count, (name, source) in enumerate(sources.items(), 1):
            kernel.run(source, cell=name)
            # Each reply gets its whole text, so that only its state can make it fail.
            kernel.run(f"while len(engine.calls) < {count}: time.sleep(0.01)")
            kernel.run("call = engine.calls[-1]; call.say(call.contents[-1])")
            kernel.run("%chat stop stopped" if name == "stopped" else "call.finish()")
        saved = {
            "finished": output_when("finished", lambda text: "Hello" in text),
            "streaming": output_when("streaming", lambda text: "before it finished" in text),
            "stopped": output_when("stopped", lambda text: "Stopped" in text),
            "first": output_when("stale", lambda text: "First" in text),
        }
        kernel.run("%%chat stale\nEdited", cell="first")
        saved["stale"] = output_when("stale", lambda text: "Hello" in text and "Stale" in text)
    finally:
        kernel.close()
    path = write_notebook(tmp_path / "n.ipynb", SETUP, *sources.values())
    notebook = nbformat.read(path, 4)
    for cell, name in zip(notebook.cells[1:], sources, strict=True):
        cell.update(execution_count=1, outputs=[saved[name]])
    nbformat.write(notebook, path)
    assert {list(sources)[number - 1] for number in failed_cells(nbval(path))} == {"streaming", "stopped", "stale"}


@pytest.mark.slow
def test_a_sweeps_warning_reaches_cis_output_and_fails_no_notebook(tmp_path):
    in_python = "import mlx_notebook as mn\nmn.Session('m').sweep('Python', expect=lambda reply, row: None).pass_rate"
    path = write_notebook(tmp_path / "n.ipynb", SETUP, "%%chat --expect None\nA cell", in_python)
    refreshed = run_module("mlx_notebook", "refresh", path)
    result = nbval(path)
    for each in (refreshed, result):
        assert each.returncode == 0, each.stdout
        assert "begins 'A cell': The check gave None" in each.stdout and "'Python': The check gave None" in each.stdout
