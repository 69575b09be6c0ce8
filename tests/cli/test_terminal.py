import json
import sys

import pexpect
import pytest
from support.kernels import child_environment, run_module, run_python, scripted_setup

SCRIPTED = "from support import scripted; scripted.install(pause=0.01); from mlx_notebook.cli.main import main; "


@pytest.fixture
def spawn(tmp_path):
    children = []

    def start(*arguments):
        home = {"XDG_STATE_HOME": str(tmp_path), "IPYTHONDIR": str(tmp_path)}
        env = child_environment(TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1", **home)
        children.append(
            pexpect.spawn(sys.executable, list(arguments), cwd=tmp_path, env=env, encoding="utf-8", timeout=60)
        )
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


def test_chat_through_a_terminal(spawn, tmp_path):
    chat = spawn("-c", SCRIPTED + "raise SystemExit(main(['chat', '--system', 'S']))")

    def type_(keys, expected):
        # The prompt turns bracketed paste on while it reads keys, and off when it has a line.
        chat.expect_exact("\x1b[?2004h")
        chat.send(keys + "\r")
        chat.expect_exact("\x1b[?2004l")
        chat.expect_exact(expected)

    type_("forgotten", "forgotten")
    type_("/reset", "empty")
    type_("hellp\x7fo", "hello")
    type_("\x1b[A again", "hello again")
    type_("undone", "undone")
    type_("/undo", "Undone")
    type_("slow " * 400, "slow slow")
    chat.sendintr()
    chat.expect_exact("Stopped")
    type_("/nope", "no command /nope")
    type_("/save s.json", "Saved")
    chat.expect_exact("\x1b[?2004h")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0
    saved = json.loads((tmp_path / "s.json").read_text())
    assert [turn["messages"][1]["content"] for turn in saved["turns"]] == ["hello", "hello again"]
    assert saved["settings"]["system"] == "S"


@pytest.mark.slow
def test_piped_input_gives_only_replies_on_standard_output(tiny):
    result = run_module(
        "mlx_notebook",
        "chat",
        "-m",
        tiny,
        "--prefill",
        "A\x1b[2J",
        "--stop",
        "---",
        "--max-tokens",
        "1",
        stdin="\ufeffone\r\n\ntwo\n",
    )
    assert result.returncode == 0 and result.stdout.count("A\\x1b[2J") == 2 and "\x1b" not in result.stdout
    assert result.stderr == "Cut short by --max-tokens.\n" * 2


def pipe(flags, lines, cwd=None):
    return run_python(SCRIPTED + f"raise SystemExit(main({['chat', *flags]!r}))", cwd=cwd, stdin=lines)


@pytest.mark.slow
def test_piped_lines_arrive_without_their_byte_order_mark_and_line_ends(tmp_path):
    assert pipe([], "\ufeffone\r\n\ntwo\n/save s.json\n", tmp_path).returncode == 0
    assert pipe(["--load", "s.json"], "three\n/save s.json\n", tmp_path).returncode == 0
    turns = json.loads((tmp_path / "s.json").read_text())["turns"]
    assert [turn["messages"][0]["content"] for turn in turns] == ["one", "two", "three"]


@pytest.mark.slow
def test_a_failed_reply_ends_a_piped_chat():
    result = pipe([], "one\nFAIL\nnever\n")
    assert (result.returncode, result.stdout.split()) == (1, ["one"]) and "It broke" in result.stderr


@pytest.mark.slow
def test_a_bad_option_is_one_line_and_a_failing_status():
    result = run_module("mlx_notebook", "chat", "--temp", "-1", stdin="")
    assert (result.returncode, result.stderr) == (1, "mlx-notebook: temp must be a number of 0 or more, not '-1'.\n")


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    heavy = "['mlx', 'jinja2', 'IPython', 'prompt_toolkit', 'nbformat', 'asyncio']"
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy})); from mlx_notebook.cli.main import main; main(['chat', '-h'])"
    assert "--max-tokens" in run_python(code).stdout


def test_the_magic_streams_as_text_in_terminal_ipython(spawn, tmp_path):
    (tmp_path / "run.py").write_text(
        f"get_ipython().run_cell({scripted_setup(pause=0.01)!r})\nget_ipython().run_cell('%%chat\\nfirst ' + 'more ' * 9000)"
    )
    ipython = spawn("-m", "IPython", "run.py")
    ipython.expect_exact("default · turn 1 · scripted")
    ipython.expect_exact("first more more", timeout=20)
    assert ipython.isalive()
