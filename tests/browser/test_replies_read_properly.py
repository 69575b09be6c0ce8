"""How replies look and what their buttons do: streaming, finished, untrusted and exported."""

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect
from support.kernels import scripted_setup
from support.lab import NOTEBOOK

pytestmark = pytest.mark.slow
FIRST, SECOND = 'ran = "<b>"\nprint(ran)', "second = 2"
REPLY = rf"""| Rule | Formula |
|---|---|
| Bayes | $P(A|B)$ |

**Python** هي لغة برمجة سهلة.

1. هذه لغة برمجة سهلة.

\[
\begin{{aligned}} a + a + a &= b \\
+ c &= \boxed{{42}} \end{{aligned}}
\]

```python
{FIRST}
```

```
{SECOND}
```
"""
SOURCES = f"() => {NOTEBOOK}.content.widgets.map((cell) => cell.model.sharedModel.getSource())"
TEXT_BOX = """(element) => {
    const range = document.createRange();
    range.selectNodeContents(element);
    return range.getBoundingClientRect().toJSON();
}"""
NO_CLIPBOARD_API = """() => {
    window.clipboard = navigator.clipboard;
    Object.defineProperty(navigator, "clipboard", {value: undefined, configurable: true});
}"""


def start_reply(lab, name):
    say = f"engine.calls[0].say({REPLY!r})"
    lab.create(name, scripted_setup() + "\nengine.manual = True", "%%chat\nGo", say, "engine.calls[0].finish()")
    for index in (0, 1, 2):
        lab.run(index)
    expect(lab.live(1).locator("pre")).to_have_count(2, timeout=60_000)


@pytest.fixture(scope="module")
def saved(running_lab):
    start_reply(running_lab, "saved.ipynb")
    running_lab.run(3)
    running_lab.final(1)
    running_lab.save()
    return nbformat.read(running_lab.folder / "saved.ipynb", 4)


def assert_runs_right_to_left(view):
    answer = view.locator(".mlxn-answer").bounding_box()
    for block in (view.locator("p[dir]"), view.locator("li")):
        assert block.evaluate(TEXT_BOX)["right"] > answer["x"] + answer["width"] - 40
    first_word = view.locator("strong").bounding_box()
    assert first_word["x"] + first_word["width"] == pytest.approx(answer["x"] + answer["width"], abs=2)


def assert_maths_is_drawn(view):
    expect(view.locator(".mlxn-latex:visible")).to_have_count(0)
    expect(view.locator("td math")).to_be_visible()
    expect(view.locator("menclose")).to_have_css("border-top-style", "solid")
    ends = [cell.evaluate(TEXT_BOX)["right"] for cell in view.locator("mtd:first-child").all()]
    assert len(ends) == 2 and ends[0] == pytest.approx(ends[1], abs=1)


def assert_copies(page, view):
    """Once as on localhost, and once as on a page served over plain http."""
    buttons = view.locator(".mlxn-copy")
    page.evaluate("navigator.clipboard.writeText('')")
    buttons.first.click()
    expect(buttons.first).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == FIRST
    page.evaluate(NO_CLIPBOARD_API)
    buttons.last.click()
    expect(buttons.last).to_have_text("Copied")
    assert page.evaluate("delete navigator.clipboard, clipboard.readText()") == SECOND


def test_a_reply_reads_properly_while_streaming_and_when_finished(lab):
    start_reply(lab, "reads.ipynb")
    for view in (lambda: lab.live(1), lambda: lab.run(3) or lab.final(1)):
        shown = view()
        assert_runs_right_to_left(shown)
        assert_maths_is_drawn(shown)
        assert_copies(lab.page, shown)


def test_an_untrusted_notebook_shows_sources_and_its_buttons_work(lab, saved):
    changed = nbformat.from_dict(saved)
    changed.metadata["changed"] = "so that the signature no longer matches"
    nbformat.write(changed, lab.folder / "untrusted.ipynb")
    lab.open("untrusted.ipynb")
    view = lab.final(1)
    expect(view.locator("math, [onclick]")).to_have_count(0)
    assert view.locator("td").all_inner_texts() == ["Bayes", "P(A|B)"]
    expect(view.get_by_text(r"+ c &= \boxed{42}")).to_be_visible()
    assert_runs_right_to_left(view)
    assert_copies(lab.page, view)

    # A viewer that sanitises and has no extension must not show buttons, even beside a trusted output's styles.
    trusted = saved.cells[1].outputs[0].data["text/html"]
    with lab.page.context.new_page() as page:
        page.set_content(f"<main>{view.evaluate('(view) => view.outerHTML')}</main>{trusted}")
        expect(page.locator("main button")).to_have_count(4)
        expect(page.locator("main :is(button, .mlxn-formula):visible")).to_have_count(0)


def test_code_blocks_are_inserted_below_in_order_and_not_run(lab, saved):
    lab.open("saved.ipynb")
    before = lab.page.evaluate(SOURCES)
    for button in lab.final(1).get_by_role("button", name="Insert code").all():
        button.click()
    assert lab.page.evaluate(SOURCES) == [*before[:2], FIRST, SECOND, *before[2:]]
    lab.run(4, "print('ran' in dir())")
    expect(lab.output(4)).to_have_text("False", timeout=60_000)


def test_exported_html_draws_maths_and_copies_but_offers_no_insert(lab, saved):
    exported, _ = HTMLExporter().from_notebook_node(saved)
    address = f"{lab.url}exported.html"
    with lab.page.context.new_page() as page:
        # The export asks the web for MathJax and require.js, which this test does without.
        page.route("**", lambda route: route.abort())
        page.route(address, lambda route: route.fulfill(body=exported, content_type="text/html"))
        page.goto(address)
        view = page.locator(".mlxn")
        assert_maths_is_drawn(view)
        assert_copies(page, view)
        expect(view.get_by_role("button", name="Insert code")).to_have_count(0)
