"""The manual agrees with the product."""

import re

import pytest
from support.kernels import Kernel
from support.needs import REPOSITORY

import mlx_notebook as mn
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.notebook.magics.chat_magics import ChatMagics
from mlx_notebook.notebook.magics.commands import COMMANDS

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def test_the_reference_is_the_help():
    page = (REPOSITORY / "docs/magics.md").read_text()
    for each in (*BY_FLAG.values(), *COMMANDS.values()):
        assert f"| `{each.usage}` | {each.help}" in page
    assert not [name for name in ChatMagics.class_traits(config=True) if f"`{name}`" not in page]


def test_every_public_name_is_documented(engine):
    pages = "".join((REPOSITORY / "docs" / name).read_text() for name in ("python.md", "sweeps.md"))
    session = mn.Session()
    names = {*mn.__all__, *dir(session), *dir(session.send("q")), *vars(mn.Sweep)}
    assert not [name for name in names if name[0] != "_" and not re.search(rf"[`.]{name}\b", pages)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_every_example_runs(tmp_path):
    blocks = [block for page in PAGES for block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)]
    examples = [code for language, code in blocks if language in ("", "python")]
    assert len(examples) >= 8
    kernel = Kernel(cwd=tmp_path)
    try:
        for code in examples:
            assert not [
                output for output in kernel.run(code) if output["kind"] == "error" or output.get("name") == "stderr"
            ], code
    finally:
        kernel.close()
