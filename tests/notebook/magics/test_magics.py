import functools

import pytest
from IPython.core.completer import provisionalcompleter
from support import scripted

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.notebook.magics.commands import COMMANDS
from mlx_notebook.protocol.backend import ModelStatus, Status
from mlx_notebook.protocol.request import ModelSpec


@pytest.mark.parametrize(
    "body",
    [
        'Return {"a": 1}',
        r"\frac{a}{b}",
        "${#a[@]}",
        ">>> a = 1\n... b\n1",
        "In [1]: a\n   ...: b",
        "  indented\n\n%ls?  ",
    ],
)
def test_a_body_arrives_as_typed(notebook, engine, body):
    notebook.run("a = 3")
    notebook.run(f"\n%%chat\n\n \n{body}\n  \n\n")
    assert engine.calls[0].contents == [body]


def test_option_values_arrive_as_typed_and_expand_once(notebook, engine):
    notebook.run(r"a = 3; path = 'C:\\new {{ a }}'; t = 0.5")
    notebook.run(
        '%%chat s --regex "\\d{3}" --system "It\'s $a\\n{{ path }}" \\\n  --temp {{ t }} --stop \\n --stop ---\n{{ path }}'
    )
    options = engine.calls[0].request.options
    assert engine.calls[0].contents == ["It's $a\nC:\\new {{ a }}", "C:\\new {{ a }}"]
    assert (options.regex, options.temp, options.stop) == (r"\d{3}", 0.5, ("\n", "---"))


def test_every_generation_flag_reaches_the_request(notebook, engine):
    notebook.run(
        "%%chat -m m --revision r --adapter-path p -t 1 --top-p .9 --top-k 4 --min-p .1 --repetition-penalty 1.1 "
        "--presence-penalty .3 --frequency-penalty -1 "
        "--max-tokens 9 --seed 2 --prefill P --no-think --template-arg a=1 --template-arg b=x --raw "
        '--overflow drop-oldest --schema {"type": "object", "additionalProperties": false}\n{{ raw }}'
    )
    request = engine.calls[0].request
    assert (request.model, engine.calls[0].contents) == (ModelSpec("m", "r", "p"), ["{{ raw }}"])
    assert list(vars(request.options).values()) == [
        *(1, 0.9, 4, 0.1, 1.1, 0.3, -1, 9, (), 2, "P"),
        {"enable_thinking": False, "thinking": False, "a": 1, "b": "x"},
        *('{"type": "object", "additionalProperties": false}', None, None, ()),
        *((), "drop-oldest", "chat"),
    ]


def test_roles_once_from_and_out(notebook, engine):
    notebook.run("%%chat doc --role system -m m\nS")
    notebook.run("%%chat doc --role user\nU")
    assert notebook.run("%%chat doc --role assistant\nA") == "doc · assistant message added · 1 character"
    assert notebook.run("%%chat doc --once -o r\nonce") == "doc · turn 2 (once) · m\nonce"
    assert notebook.run("%%chat branch --from doc\n{{ r }} more") == "branch · turn 2 · m\nonce more"
    assert notebook.run("%%chat branch --once --before 2\nagain").startswith("branch · turn 2")
    assert [call.contents for call in engine.calls] == [
        ["S", "U", "A", last] for last in ("once", "once more", "again")
    ]
    assert [len(mn.sessions[name].messages) for name in ("doc", "branch")] == [3, 5]


def test_config_sets_defaults_for_magics_and_python(notebook, engine):
    notebook.run('%config ChatMagics.model = "m"\n%config ChatMagics.temp = 0.4\n%config ChatMagics.max_batch = 3')
    notebook.run("%config ChatMagics.top_k = -1")
    assert "ChatMagics.top_k must be a whole number" in str(notebook.attempt("%%chat\na"))
    notebook.run("%config ChatMagics.top_k = 0")
    notebook.run("%%chat\na")
    notebook.run("%%chat --temp 0\nb")
    notebook.run("%reload_ext mlx_notebook")
    from mlx_notebook.chat.runtime import default_runtime as runtime

    runtime.router.started_engine = engine
    mn.Session().send("c")
    assert [(call.request.model.name, call.request.options.temp) for call in engine.calls] == [
        ("m", 0.4),
        ("m", 0),
        ("m", 0.4),
    ]
    assert runtime.router.engine_settings.max_batch == 3


def test_the_saved_output_says_how_a_reply_ended_and_keeps_figures_in_metadata(notebook):
    assert notebook.run("%%chat -m /some/where/model --max-tokens 2\nwhy|||a b c") == (
        "default · turn 1 · model\n[Reasoning]\nwhy\n[Answer]\na\n[Cut short by --max-tokens.]"
    )
    metadata = notebook.outputs[None][0]["metadata"]["mlx_notebook"]
    assert (metadata["finish_reason"], metadata["usage"]["completion_tokens"]) == ("length", 2)
    assert "seed " in notebook.run("%%chat --seed random\na")


def test_formats(notebook):
    for flags, expected in (("", "<strong>a</strong>"), ("-f text", "**a**"), ("--regex x", "**a**")):
        notebook.run(f"%%chat {flags}\n**a**")
        assert expected in notebook.text(kind="text/html")
    assert notebook.run('%%chat --schema {}\n{"é":[1]}').endswith('{\n  "é": [\n    1\n  ]\n}')


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%chat --tmep 1\nq", "There is no option --tmep. Did you mean --temp?"),
        ("%%chat --max 1\nq", "There is no option --max."),
        ("%%chat --temp -1\nq", "--temp must be a number of 0 or more, not '-1'."),
        ("%%chat --temp\nq", "--temp needs a value"),
        ("%%chat -t 1 --temp 2\nq", "given twice"),
        ("%%chat what is this\nq", "the line takes one session name"),
        ("%%chat my-chat\nq", "must be an identifier"),
        ("%%chat --system It's\nq", "never closed"),
        ("%%chat", "The message is empty"),
        ("%%chat\n{{ a b }}", "--raw"),
        ("%%chat new --from defualt\nq", "Did you mean default?"),
        ("%%chat --from default\nq", "fork of itself"),
        ("%%chat --role robot\nq", "system, user or assistant"),
        ("%%chat --role user --temp 1\nq", "--role generates nothing"),
        ("%%chat -o 1x\nq", "--out must be an identifier"),
        ("%%chat --before 1\nq", "Add --once"),
        ("%%chat --once --before 5\nq", "from 1 to 2"),
        ("%%chat --schema Missing\nq", "no variable 'Missing'"),
        ("%%chat --each x=[1] --expect (\nq", "--expect takes a Python expression"),
        ("%%chat --each x=[1,2]\nFAIL", "2 of 2 rows failed"),
        ("%%chat\nFAIL", "It broke"),
        ("%chat histroy", "Did you mean history?"),
        ("%chat record on", "`record` takes a file's name"),
        ("%chat record replay", "`record` takes a file's name"),
        ("%chat save default", "%chat save S FILE"),
        ("%chat undo 3", "the session has 1"),
        ("%chat load default nothing.json", "Cannot read"),
        ("%chat stop nobody", "no session 'nobody'"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(notebook, cell, message):
    notebook.run("%%chat\nkept")
    error = notebook.attempt(cell)
    (shown,) = error._render_traceback_()
    assert isinstance(error, mn.ChatError) and message in shown and "\n" not in shown
    assert list(mn.sessions) == ["default"] and len(mn.sessions["default"].messages) == 2


def test_commands(notebook, capsys):
    for word in "abc":
        notebook.run(f"%%chat s -m m\n{word}")
    notebook.run(
        "name = 'my file.json'\n%chat undo s 2\n%chat save s {{ name }}\n%chat reset s\n%chat load t {{ name }}"
    )
    assert notebook.run("%chat history t") == "t · 2 messages\nuser: a\nassistant: a"
    assert notebook.run("%chat list\n%chat status").startswith("Back end  scripted")
    assert capsys.readouterr().out == "s: 0 turns, m\nt: 1 turn, m\n"
    assert repr(mn.sessions["t"]) == "<Session t, 1 turn, m>"


def test_commands_say_what_they_did_in_outputs_that_nbval_leaves_out(notebook):
    for word in "ab":
        notebook.run(f"%%chat s -m m\n{word}")
    for line, said in [
        ("save s f.json", "Saved 2 turns of s to f.json."),
        ("undo s", "Dropped 1 turn. s now has 1 turn."),
        ("reset s", "Dropped 1 turn. s is empty."),
        ("load t f.json", "Loaded 2 turns from f.json into t."),
        ("record r.jsonl --mode auto", "The recording is r.jsonl, in auto mode."),
        ("status", "Recording r.jsonl, in auto mode"),
        ("record off", "The recording is off."),
        ("unload", "No model was loaded."),
    ]:
        assert notebook.run(f"%chat {line}").split("\n")[-1] == said
        assert notebook.outputs[None][0]["metadata"] == {"mlx_notebook": {"compared": False}}


def test_loading_a_transcript_says_when_it_gains_the_default_system_prompt(notebook, engine, tmp_path):
    (tmp_path / "f.json").write_text('[{"role": "user", "content": "L"}]')
    notebook.run("%config ChatMagics.system = 'Be brief.'")
    assert "will see the default one: 'Be brief.'" in notebook.run("%chat load s f.json")
    notebook.run('%%chat s --system ""\nq')
    assert engine.calls[0].contents == ["L", "q"]
    assert "default one" not in notebook.run("%chat save s g.json\n%chat load s g.json")


@pytest.mark.parametrize("line", ["%chat", "%chat help"])
def test_help_describes_the_commands_and_how_to_begin(notebook, line):
    text = notebook.run(line)
    assert all(words in text for words in (*COMMANDS, "ChatMagics.model =", "ChatMagics.system =", "--system"))


def test_stop_and_wait(notebook, engine):
    engine.manual = True
    notebook.run("%config ChatMagics.live = True")
    for name in "ab":
        notebook.run(f"%%chat {name} -o {name}\nq")
    notebook.run("%chat stop a")
    assert [call.cancelled for call in engine.calls] == [True, False]
    engine.pause = 0.02
    notebook.run("%%chat c -o c\none two")
    notebook.run("%chat wait c\n%chat stop")
    assert [notebook.shell.user_ns[name].finish_reason for name in "abc"] == ["cancelled", "cancelled", "stop"]


def test_a_sweeps_saved_output_is_bounded_and_the_same_every_time(notebook):
    notebook.run("rows = [{'text': f'<b>{n}', 'label': f'<b>{n - n % 2}'} for n in range(100)]")
    cell = '%%chat --each rows --each p={"bare": "", "noisy": "x"} --expect "reply.text == label" -o runs\n{{ p }}{{ text }}'
    text, html = notebook.run(cell), notebook.text(kind="text/html")
    assert text.split("\n")[1:6] == [
        "p=bare: 50% passed (50 of 100; 95% interval 40% to 60%)",
        "p=noisy: 0% passed (0 of 100; 95% interval 0% to 4%)",
        "Against p=bare, p=noisy fixed 0 rows and broke 50 of 100: -50 points (95% interval -59 to -39). "
        "It is worse, and that is unlikely to be chance (p < 0.001).",
        "row | text | label | p | reply | result",
        "1 | <b>0 | <b>0 | noisy | x<b>0 | fail",
    ]
    assert html.count("<tr>") == 51 and "<b>" not in html
    assert (notebook.run(cell), notebook.text(kind="text/html")) == (text, html)
    assert notebook.shell.user_ns["runs"].pass_rate == 0.25


def test_min_pass_fails_the_cell_after_showing_the_rows(notebook):
    cell = "%%chat --each n=[1, 2, 3, 4] --expect n>1 --min-pass {}\n{{{{ n }}}}"
    assert "75% passed" in notebook.run(cell.format(0.75))
    assert "3 of 4 rows passed (75.0%), below the minimum of 80.0%" in str(notebook.attempt(cell.format(0.8)))
    assert "75% passed" in notebook.text()


def test_one_missing_row_of_a_recording_fails_the_sweeps_cell(notebook):
    notebook.run("%chat record r.jsonl --mode auto")
    notebook.run("%%chat -m m --each n=[1]\n{{ n }}")
    notebook.run("%chat record r.jsonl --mode replay")
    assert isinstance(notebook.attempt("%%chat -m m --each n=[1, 2]\n{{ n }}"), mn.RecordingError)
    notebook.run("%chat record off")
    assert notebook.run("%%chat -m m\nnew")


def test_inspect_gives_a_cell_that_asks_the_same_question(notebook, engine):
    import html
    import re

    notebook.run("%%chat doc -m m\nfirst")
    notebook.run(
        '%%chat s --once --from doc --system "S\\n" -t 0.5 --stop "\\"!" --think --choice a --raw\n{{ x }} "y"'
    )
    assert "[computed]S\n first first" in notebook.run("%chat inspect s")
    page = notebook.text(kind="text/html")
    head, tail = (html.unescape(re.search(f'data-{side}="([^"]*)"', page)[1]) for side in ("head", "tail"))
    typed = "".join(map(html.unescape, re.findall('data-typed="([^"]*)"', page)))
    notebook.run(head + typed + tail)
    asked, branched = (call.request for call in engine.calls[1:])
    assert branched.messages == asked.messages
    assert vars(branched.options) == vars(asked.options) | {"prefill": '{{ x }} "y"'}


def test_help_covers_every_flag_and_command(notebook):
    assert all(name in notebook.shell.find_cell_magic("chat").__doc__ for name in BY_FLAG)
    assert all(name in notebook.shell.find_line_magic("chat").__doc__ for name in COMMANDS)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("%%chat su", ["support"]),
        ("%%chat x --top", ["--top-k", "--top-p"]),
        ("%%chat x --from ", ["support"]),
        ("%%chat --role a", ["assistant"]),
        ("%chat un", ["undo", "unload"]),
        ("%chat unload owner/m", ["owner/model"]),
        ("%chat record o", ["off"]),
        ("%chat history s", ["support"]),
        ("%chat record f --mode re", ["replay"]),
    ],
)
def test_tab_completes(notebook, typed, expected):
    notebook.run("%%chat support\nq")
    notebook.run("%chat unload\n%unload_ext mlx_notebook\n%load_ext mlx_notebook")
    scripted.install().status = lambda: Status(models=(ModelStatus("owner/model", 0, "", True, "", "", ""),))
    with provisionalcompleter():
        found = list(notebook.shell.Completer.completions(typed, len(typed)))
    assert [typed[: each.start] + each.text for each in found] == [
        f"{typed.rpartition(' ')[0]} {word}" for word in expected
    ]


def test_a_lone_expression_spreads_a_list_and_unsets_on_none(notebook, engine):
    notebook.run("labels = ['good', 'bad']")
    notebook.run("%%chat --each k=[None, 40] --top-k {{ k }} --choice {{ labels }} --choice other\nq")
    assert [(c.request.options.top_k, c.request.options.choice) for c in engine.calls] == [
        (k, ("good", "bad", "other")) for k in (0, 40)
    ]
    assert "Did you mean labels?" in str(notebook.attempt("%%chat --choice {{ lables }}\nq"))


def test_expect_cannot_pass_or_fail_by_accident(notebook, engine):
    notebook.run("def is_one(reply, row): return reply.text == '1'")
    cell = '%%chat --each label=[1, 2] --expect "{}"\n{{{{ label }}}}'
    assert "Did you mean label?" in str(notebook.attempt(cell.format("reply.text == lable"))) and not engine.calls
    for expression in ("is_one", "any(c == '1' for c in reply.text)"):
        assert "50% passed" in notebook.run(cell.format(expression))
    for expression in ("reply", "reply.text.isdigit"):
        assert "not true or false" in str(notebook.attempt(cell.format(expression)))


@pytest.mark.parametrize("flags", ["", "--each n=[1,2]", "--each n=range(20)"])
def test_the_saved_output_says_how_many_messages_the_model_did_not_see(notebook, engine, monkeypatch, flags):
    monkeypatch.setattr(scripted, "Finished", functools.partial(scripted.Finished, dropped_messages=2))
    notebook.run(f"%%chat --overflow drop-oldest {flags}\nHi")
    assert all("did not see the 2 oldest messages" in notebook.text(kind=kind) for kind in ("text/plain", "text/html"))
    assert engine.calls[-1].request.options.overflow == "drop-oldest"


def test_serve_returns_a_server_that_a_client_in_the_same_cell_can_block_on(notebook):
    shown = notebook.run(
        "import openai\n%config ChatMagics.model = 'm'\nserver = %chat serve\n"
        "with openai.OpenAI(base_url=server.base_url, api_key=server.api_key) as client:\n"
        "    text = client.completions.create(model='m', prompt='Hi').choices[0].text"
    )
    server = notebook.shell.user_ns["server"]
    assert notebook.shell.user_ns["text"] == "Hi" and server.base_url in shown and server.api_key not in shown
    notebook.run("%reload_ext mlx_notebook")
    assert repr(server) == "<Server, closed>"


def test_a_default_key_is_dropped_with_its_address_and_can_be_given_again(notebook):
    def key_after(*settings):
        notebook.run("\n".join(f"%config ChatMagics.{setting}" for setting in settings))
        return default_runtime.defaults.get("api_key_env")

    assert key_after("api_key_env = 'K'", "base_url = 'https://a.example/v1'") == "K"
    assert key_after("base_url = 'https://a.example:443/v2'") == "K"
    assert key_after("base_url = 'http://a.example/v1'") is None
    assert key_after("base_url = 'https://b.example/v1'", "api_key_env = 'K'") == "K"
