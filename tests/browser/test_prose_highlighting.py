"""The extension highlights a %%chat body as prose."""

import pytest
from playwright.sync_api import expect
from support.lab import NOTEBOOK

pytestmark = pytest.mark.slow
BODY = "It's a list for 3 people, and not a class # really"


def coloured(lab, index):
    return lab.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".cm-line > span")


def test_only_the_line_and_jinja_tags_of_a_chat_cell_have_a_colour(lab):
    lab.create("prose.ipynb", f"%%chat \\\n  --once\n{BODY} {{{{ name }}}} or {{this}}", "%%chatty\nfor x in y: pass")
    expect(coloured(lab, 0)).to_have_text(["%%chat \\", "--once", "{{ name }}"])
    expect(coloured(lab, 1)).to_contain_text(["for", "in", "pass"])


def test_a_chat_cell_under_another_magic_is_prose_too(lab):
    lab.create("timed.ipynb", f"%%time\n%%chat --once\n{BODY}", "%%time\nfor x in y: pass")
    expect(coloured(lab, 0)).to_have_text(["%%time", "%%chat --once"])
    expect(coloured(lab, 1)).to_contain_text(["for", "in", "pass"])


def test_highlighting_follows_the_first_line_as_it_is_edited(lab):
    lab.create("edited.ipynb", "for x in list(): pass")
    edit = f"([end, text]) => {NOTEBOOK}.content.widgets[0].model.sharedModel.updateSource(0, end, text)"
    lab.page.evaluate(edit, [0, "%%chat\n"])
    expect(coloured(lab, 0)).to_have_text(["%%chat"])
    lab.page.evaluate(edit, [len("%%chat\n"), ""])
    expect(coloured(lab, 0)).to_contain_text(["for", "in", "list", "pass"])
