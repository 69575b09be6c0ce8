"""A cell reuses the reply of an earlier run only for the same request to the same weights."""

import pydantic
from support.front_end import Page


def test_taking_back_an_edit_reuses_the_reply_from_before_it(notebook, engine):
    for text in ("one", "two", "one"):
        notebook.run(f"%%chat -o reply\n{text}", "a")
    reply = notebook.shell.user_ns["reply"]
    assert (len(engine.calls), reply.text, [each.text for each in reply.earlier]) == (2, "one", ["two", "one"])
    assert (reply.timing.time_to_first_token, reply.timing.tokens_per_second) == (None, None)


def test_an_unchanged_run_keeps_the_earlier_replies(notebook, engine):
    for line in ("\nold", "\nnew", " --top-k 5\nnew", " --top-k 5\nnew"):
        notebook.run(f"%%chat -o reply{line}", "a")
    assert [each.text for each in notebook.shell.user_ns["reply"].earlier] == ["new", "old"]


def test_a_schema_that_is_enforced_differently_is_a_new_request(notebook, engine):
    for kind in (pydantic.NaiveDatetime, pydantic.AwareDatetime):
        notebook.shell.user_ns["Event"] = pydantic.create_model("Event", at=(kind, ...))
        notebook.run("%%chat --schema Event\nWhen?", "a")
    assert len(engine.calls) == 2


def test_weights_that_the_cell_itself_has_changed_are_asked_again(notebook, engine, tmp_path):
    (tmp_path / "model.safetensors").write_text("before")
    ask = f"get_ipython().run_cell_magic('chat', '--once -m {tmp_path}', 'Hi')  # %chat\n"
    page = Page(notebook, A=ask)
    page.run("A")
    page.edit("A", f"{ask}open({str(tmp_path / 'model.safetensors')!r}, 'w').write('trained now')\n{ask}")
    page.run("A")
    assert len(engine.calls) == 2
