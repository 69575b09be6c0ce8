"""The inspector's list of alternatives, and its layout."""

import nbformat
import pytest
from playwright.sync_api import expect
from support.kernels import scripted_setup

pytestmark = pytest.mark.slow
BYTES = r"""
from mlx_notebook.protocol.events import Alternative, Delta, Token
for label, text in [(r"\xe3\x81", ""), (r"\xaf", "は")] * 80:
    engine.calls[0].emit(Delta(text, token=Token(len(text), text, -1, (Alternative(len(text), label, -1),))))
engine.calls[0].finish()
engine.token_labels = lambda model, ids: [r"\xe3\x81"] * len(ids)
"""


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_list_stays_with_its_token_while_the_pointer_moves_to_it(lab):
    lab.create("pointer.ipynb", scripted_setup(), "%%chat\n" + " ".join(f"w{n}" for n in range(120)), "%chat inspect")
    lab.run_all()
    view = lab.final(2)
    view.locator(".mlxn-token").nth(2).hover()
    expect(view.locator(".mlxn-alternatives")).to_contain_text('" w2" had')
    lab.page.mouse.move(*centre(view.get_by_role("button", name="other")), steps=12)
    lab.page.wait_for_timeout(400)
    lab.page.mouse.down()
    lab.page.mouse.up()
    expect(view.get_by_role("status")).to_contain_text("Copied")
    assert '--prefill "w0 w1other"' in lab.page.evaluate("navigator.clipboard.readText()")
    view.locator(".mlxn-token").last.hover()
    expect(view.locator(".mlxn-alternatives")).to_contain_text('" w119" had')
    lab.page.mouse.move(0, 0)
    expect(view.locator(".mlxn-alternatives")).to_be_hidden()


def test_text_with_no_spaces_wraps_whether_or_not_the_notebook_is_trusted(lab):
    setup = scripted_setup() + "\nengine.manual = True"
    path = lab.create("wrap.ipynb", setup, "%%chat\n" + "x" * 100, BYTES, "%chat inspect")
    lab.run_all()
    overflows = "(view) => [view, ...view.querySelectorAll('div')].some((box) => box.scrollWidth > box.clientWidth + 1)"
    assert not lab.final(3).evaluate(overflows)
    lab.final(3).locator(".mlxn-token").first.hover()
    expect(lab.final(3).locator(".mlxn-alternatives")).to_contain_text('"‹e3 81›" 36.8% (part of a character)')
    expect(lab.final(3).get_by_role("button")).to_have_count(0)
    lab.save()
    changed = nbformat.read(path, 4)
    changed.metadata["changed"] = "so that the signature no longer matches"
    nbformat.write(changed, lab.folder / "wrap-untrusted.ipynb")
    lab.open("wrap-untrusted.ipynb")
    expect(lab.final(3).locator("[data-top]")).to_have_count(0)
    assert not lab.final(3).evaluate(overflows)
