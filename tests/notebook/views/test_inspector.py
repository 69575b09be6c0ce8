import json
import shutil

import pytest
from support import needs
from support.markup import parse

from mlx_notebook.notebook.line_grammar import MAX_LINE
from mlx_notebook.notebook.views import changes


def branches(notebook):
    """Each token's name, with the cells that it offers."""
    page = parse(notebook.text(kind="text/html").replace("<wbr>", ""))
    reply, before = page.find(".//*[@class='mlxn-tokens']"), ""
    for token in reply:
        offered = [typed for _, _, typed, obstacle in json.loads(token.get("data-top")) if not obstacle]
        yield (
            token.get("data-name"),
            [reply.get("data-head") + before + text + reply.get("data-tail") for text in offered],
        )
        before += token.get("data-typed")


def test_a_reply_replayed_from_a_released_recording_offers_only_allowed_branches(notebook, engine):
    shutil.copy(needs.REPOSITORY / "tests/fixtures/released-0.1.0/released.jsonl", "old.jsonl")
    notebook.run("%chat record old.jsonl --mode replay")
    notebook.run(f"%%chat -m {needs.SMOL} --max-tokens 24 --choice good --choice bad\nGood or bad? Awful.")
    notebook.run("%chat inspect")
    assert list(branches(notebook)) == [("bad", []), ("<|im_end|>‹end of reply›", [])]
    assert notebook.outputs[None][0]["metadata"] == {"mlx_notebook": {"compared": False}} and not engine.calls


def test_the_branches_of_an_among_reply_lead_to_its_texts_whatever_the_defaults(notebook):
    notebook.run("%config ChatMagics.max_tokens = 1")
    notebook.run("%%chat -m m --among this --among others\nthis")
    notebook.run("%chat inspect")
    ((_, (same, other)),) = branches(notebook)
    assert notebook.run(same).endswith("this") and notebook.run(other).endswith("others")


def test_no_branch_is_too_long_to_run(notebook):
    notebook.run(f"%%chat -m m\n{('x' * 999 + ' ') * 21}")
    notebook.run("%chat inspect")
    cells = [cell for _, offered in branches(notebook) for cell in offered]
    assert MAX_LINE - 1000 < max(cell.index("\n") for cell in cells) <= MAX_LINE


def test_a_change_beyond_the_compared_words_is_not_called_the_same_text(notebook, monkeypatch):
    monkeypatch.setattr(changes, "COMPARED_WORDS", 4)
    for source in ("%%chat -m m\n这是红色的", "%%chat -m m\n这是红色吗", "%chat inspect"):
        notebook.run(source, cell=source[:6])
    assert "Only the first 4 words" in notebook.text("%chat ", "text/html")


@pytest.mark.slow
@pytest.mark.parametrize("engine", [None])
def test_every_branch_offered_by_the_real_model_runs(engine, smol, notebook):
    notebook.run(
        f'%%chat --wait -m {smol} --regex "(The|It)( [a-z]+){{2}}\\.|日本[語人]" --prefill 日\nName a language.'
    )
    notebook.run("%chat inspect")
    found = list(branches(notebook))
    assert any("‹e" in name for name, _ in found) and found[-1] == ("<|im_end|>‹end of reply›", [])
    cells = [cell for _, offered in found for cell in offered]
    assert cells
    for cell in cells:
        assert "\n日本" in notebook.run(cell.replace("--once", "--once --wait"))
