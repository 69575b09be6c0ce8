"""Half of a UTF-16 pair, as JSON that was cut inside an emoji leaves behind, cannot be encoded as UTF-8."""

import json

import pytest
from support.kernels import Kernel, scripted_setup
from support.tiny import write_model

import mlx_notebook as mn

CUT = "cut \ud83d"


@pytest.mark.parametrize(
    "options",
    [
        *({name: CUT} for name in ("system", "prefill", "regex", "model", "revision", "adapter_path")),
        {"choice": {"a", CUT}},
        {"schema": {"enum": ["a", CUT]}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_no_model_could_take_is_refused_by_name(engine, options):
    with pytest.raises(mn.ChatError, match=f"{next(iter(options))} is not valid Unicode.*'cut .ud83d'"):
        mn.Session().send("hi", **options)


def test_text_that_may_never_reach_the_tokenizer_is_recorded_and_saved_as_it_is(engine, tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "thinking": CUT}]
    (tmp_path / "plain.json").write_text(json.dumps(messages))
    mn.Session.load(tmp_path / "plain.json").save(tmp_path / "saved.json")
    assert mn.Session.load(tmp_path / "saved.json").messages == messages
    for mode in ("auto", "replay"):
        mn.record(tmp_path / "replies.jsonl", mode)
        session = mn.Session.load(tmp_path / "saved.json")
        assert session.send("c", model="m", stop=[CUT], template_arg={"x": CUT}).text == "c"
    assert len(engine.calls) == 1


def test_text_that_does_reach_the_tokenizer_fails_its_own_reply(tmp_path):
    template = "{{ x }}{% for message in messages %}{{ message.content }}{% endfor %}"
    session = mn.Session(write_model(tmp_path, template=template))
    assert "is not valid Unicode" in str(session.send("hi", template_arg={"x": CUT}, max_tokens=1).error)
    assert session.send("hi", template_arg={"x": "whole"}, max_tokens=1).error is None


@pytest.mark.slow
def test_a_kernel_shows_it_as_a_replacement_character():
    kernel = Kernel()

    def shown(source, cell=None):
        outputs = kernel.run(source, cell)
        assert outputs and not {"error", "stream"} & {output["kind"] for output in outputs}, outputs
        return outputs[-1]["data"]

    try:
        kernel.run(f"{scripted_setup(pause=0.02)}\nimport mlx_notebook as mn\ncut = {CUT!a}")
        for cell in (None, "live"):
            table = shown(f"%%chat --each x=[cut,'{cell}'] --wait\n{{{{ x }}}}", cell)
            assert "cut \ufffd" in table["text/plain"] and "cut \ufffd" in table["text/html"]
            reply = shown("%%chat --once --wait --schema {'type':'string'}\n\"cut \\ud83d\"", cell)
            assert "cut \ufffd" in reply["text/plain"]
        kernel.run("def sweep(verdict): return mn.Session().sweep('{{ x|length }}', {'x': [cut]}, expect=verdict)")
        assert "cut \ufffd" in shown("sweep(lambda *_: True).compare(sweep(lambda *_: False))")["text/html"]
        assert kernel.run("raise mn.ChatError(cut)")[0]["evalue"] == "cut \\ud83d"
    finally:
        kernel.close()
