"""The views in JupyterLab. The engine is scripted, so that tests choose what a reply says."""

import re

import pytest
from playwright.sync_api import expect
from support.kernels import scripted_setup

expect.set_options(timeout=30_000)

RICH = """Costs $5 or $10, and $x^2$. <div>raw</div> <img src=x onerror="window.ran = 1">
[link](javascript:window.ran=1) ![cat](http://127.0.0.1:9/cat.png)

| a | b |
|---|---|
| 1 | 2 |

```python
def f():
    return "<b>"
```
"""
LONG = "First paragraph.\n\n" + "".join(f"w{number} " for number in range(3000))
MANUAL = scripted_setup() + "\nengine.manual = True"
SELECT = """(answer) => {
    const text = answer.querySelector("p:last-of-type").firstChild;
    getSelection().setBaseAndExtent(text, 0, text, 5);
}"""


def test_markdown_is_rich_inert_and_the_same_streaming_and_final(lab):
    feed = f"engine.calls[0].say('Hmm.', thinking=True)\nfor c in {RICH!r}: engine.calls[0].say(c); __import__('time').sleep(.002)"
    lab.create("rich.ipynb", MANUAL + "\nticket = 1", "%%chat\n{ticket}", feed, "engine.calls[0].finish()")
    for index in (0, 1, 2):
        lab.run(index)
    live = lab.live(1)
    expect(live.locator("pre")).to_have_text('def f():\n    return "<b>"')
    expect(live.locator(".mlxn-hint")).to_contain_text("write {{ ticket }}")
    expect(live.get_by_text("Hmm.")).to_be_hidden()
    live.get_by_text("Reasoning").press("Enter")
    expect(live.get_by_text("Hmm.")).to_be_visible()
    lab.page.wait_for_timeout(300)
    streamed, size = live.locator(".mlxn-answer").inner_html(), live.locator(".mlxn-answer").bounding_box()
    lab.run(3)
    final = lab.final(1)
    lab.page.wait_for_timeout(1000)  # for MathJax, were it to run
    assert final.locator(".mlxn-answer").inner_html().strip() == streamed.strip()
    assert final.locator(".mlxn-answer").bounding_box()["height"] == pytest.approx(size["height"], abs=2)
    expect(final.get_by_text("Hmm.")).to_be_visible()
    expect(final).to_contain_text('Costs $5 or $10, and x2x^2. <div>raw</div> <img src=x onerror="window.ran = 1">')
    assert [final.locator(tag).count() for tag in ("img", "mjx-container", "a", "math", "table")] == [0, 0, 1, 1, 1]
    assert lab.page.evaluate("window.ran") is None
    final.get_by_role("button", name="Copy code").click()
    assert lab.page.evaluate("navigator.clipboard.readText()") == 'def f():\n    return "<b>"'


def test_a_long_code_block_keeps_its_lines_streaming_and_final(lab):
    code = "".join(f"x{n} = '''a\n\nb'''  # {n}\n" for n in range(60))
    text = f"```python\n{code}```"
    feed = (
        f"text = {text!r}\nfor at in range(0, len(text) - 3, 5):\n"
        "    engine.calls[0].say(text[:-3][at : at + 5]); __import__('time').sleep(.004)"
    )
    lab.create("code.ipynb", MANUAL, "%%chat\nGo", feed, "engine.calls[0].say('```'); engine.calls[0].finish()")
    for index in (0, 1, 2):
        lab.run(index)
    expect(lab.live(1).locator("pre")).to_contain_text("# 59")
    assert lab.live(1).locator("pre").text_content().split() == code.split()
    lab.run(3)
    block = lab.final(1).locator("pre")
    lab.final(1).get_by_role("button", name="Copy code").click()
    assert lab.page.evaluate("navigator.clipboard.readText()") == code.rstrip()
    lines = block.evaluate("(pre) => (pre.clientHeight - 16) / parseFloat(getComputedStyle(pre).lineHeight)")
    assert lines == pytest.approx(180, abs=0.9)


def test_edit_rerun_stale_failed_and_delete(lab):
    show = "import mlx_notebook as mn; print([m['content'] for m in mn.sessions['default'].messages])"
    lab.create("edit.ipynb", scripted_setup(0.1), "%%chat\na red fox", "%%chat\nsecond", "%%chat\nthird", show)
    lab.run_all()
    expect(lab.output(4)).to_contain_text("third")
    lab.run(1, "%%chat\na blue fox with a long tail")
    for index in (2, 3):
        expect(lab.output(index).locator(".mlxn-stale")).to_contain_text("Stale")
    lab.final(1).get_by_text("What changed").click()
    expect(lab.final(1).locator("del").first).to_contain_text("red")
    expect(lab.final(1).locator("ins").first).to_contain_text("blue")
    lab.run(2)
    expect(lab.output(2).locator(".mlxn-stale")).to_have_count(0)
    lab.run(3, "%%chat\nhalf way FAIL")
    expect(lab.output(3).locator(".mlxn-failed")).to_contain_text(re.compile("half way.*Failed: It broke", re.DOTALL))
    lab.run(3, "%%chat --max-tokens 1\nthird time")
    expect(lab.output(3).locator(".mlxn-cut")).to_contain_text("Cut short")
    lab.select(2)
    lab.command("notebook:delete-cell")
    expect(lab.page.locator(".jp-Notebook .jp-Cell")).to_have_count(4)
    lab.run(3)
    expect(lab.output(3)).to_have_text(str(["a blue fox with a long tail"] * 2))
    expect(lab.output(2).locator(".mlxn-stale")).to_be_visible()
    lab.run(3, "from ipywidgets.widgets.widget import _instances; print(len(_instances), 'widgets')")
    expect(lab.output(3)).to_have_text("0 widgets")


def test_a_selection_survives_streaming_and_a_reloaded_page_catches_up(lab):
    lab.create("long.ipynb", scripted_setup(0.02) + f"\ntext = {LONG!r}", "%%chat\n{{ text }}")
    lab.run_all()
    answer = lab.live(1).locator(".mlxn-answer")
    expect(answer).to_contain_text("w5 ")
    answer.evaluate(SELECT)
    expect(answer).to_contain_text("w330 ")  # past the length at which a block is rendered less often
    assert lab.page.evaluate("getSelection().toString()") == "w0 w1"
    lab.save()
    lab.page.reload()
    expect(answer).to_contain_text("w450 ", timeout=60_000)
    assert " ".join(LONG.split()).startswith(" ".join(answer.inner_text().split()))
    lab.live(1).get_by_role("button", name="Stop").press("Enter")
    expect(lab.final(1)).to_contain_text(re.compile(r"First paragraph\..*Stopped", re.DOTALL))


def test_a_blocking_cell_streams_from_its_start_and_can_be_interrupted(lab):
    lab.create("block.ipynb", scripted_setup(0.02) + f"\ntext = {LONG!r}", "%%chat --wait\n{{ text }}")
    lab.run_all()
    expect(lab.live(1)).to_contain_text(re.compile(r"First paragraph\.\s+w0 w1 .* w60 "))
    lab.command("notebook:interrupt-kernel")
    expect(lab.final(1)).to_contain_text("Stopped")


def test_what_a_page_sends_to_a_view_that_has_closed_puts_no_warning_in_a_cell(lab):
    # A page may answer a view as the kernel closes it. The warning would land in whichever cell is then capturing.
    late = "%%capture kept\nimport time; time.sleep(2)"
    lab.create("late.ipynb", scripted_setup(0.1), "%%chat\na b c", "%%time\n%%chat\nd e f", late, "[kept.stderr]")
    lab.run_all()
    expect(lab.output(4)).to_contain_text("['']")


@pytest.mark.also_in_notebook_7
def test_the_inspector_shows_alternatives_and_gives_a_cell_that_takes_one(lab):
    lab.create("inspect.ipynb", scripted_setup(), '%%chat s\nsay "x" now', "%chat inspect s", "")
    lab.run_all()
    view = lab.final(2)
    expect(view.locator(".mlxn-computed")).to_have_count(len('say "x" now'))
    view.locator(".mlxn-token").first.hover()
    expect(view.locator(".mlxn-alternatives")).to_contain_text('"say" had 60.7%')
    view.locator(".mlxn-token").first.focus()
    for key in ("ArrowRight", "ArrowRight", "Tab", "Tab", "Enter"):
        lab.page.keyboard.press(key)
    cell = view.locator("textarea").input_value()
    assert cell == '%%chat s --once --before 1 --prefill "say \\"x\\"other"\nsay "x" now'
    lab.run(3, cell)
    expect(lab.final(3)).to_contain_text("s · turn 1 (once)")
