import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_notebook import ChatError
from mlx_notebook.chat.templating.render import render
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.notebook import line_grammar as line
from mlx_notebook.notebook.magics.arguments import Arguments

TRICKY = st.lists(st.sampled_from([*"\"'\\{}[]()% \tn$#-=a", "{{", "}}", "{%", "%}", "--stop", "\n", "é"])).map("".join)
TEXT = TRICKY | st.text(max_size=12)


@pytest.mark.parametrize(
    ("text", "units"),
    [
        (r"""--system "It's $a"  x""", ["--system", "It's $a", "x"]),
        (r'--regex "\d{3}" C:\dir', ["--regex", r"\d{3}", r"C:\dir"]),
        (r'"say \"hi\"" ""', ['say "hi"', ""]),
        ('--temp {{ d["k"] + 1 }}', ["--temp", '{{ d["k"] + 1 }}']),
        ('"Hi {{ d["a b"] }}!"', ['Hi {{ d["a b"] }}!']),
        ("{{ {'a': {'b': 1}} | tojson }} x", ["{{ {'a': {'b': 1}} | tojson }}", "x"]),
        ("{% if a %}x{% endif %}", ["{% if a %}x{% endif %}"]),
        ('p=["a ]", f(1, 2)] q', ['p=["a ]", f(1, 2)]', "q"]),
        ('{"a": {"b": "c d"}}', ['{"a": {"b": "c d"}}']),
        ("--prefill { --stop [ x", ["--prefill", "{", "--stop", "[", "x"]),
        (r"\( a \) [^']+", [r"\(", "a", r"\)", "[^']+"]),
    ],
)
def test_split(text, units):
    assert line.split(text) == units


def test_an_option_always_takes_the_next_unit():
    parsed = line.parse("--stop --- --stop --wait s --temp=1 --once", BY_FLAG, "")
    assert (parsed.words, parsed.values) == (["s"], {"stop": ["---", "--wait"], "temp": ["1"], "once": []})


@settings(max_examples=600)
@given(TEXT)
def test_any_line_parses_or_gets_a_chat_error(text):
    try:
        assert isinstance(Arguments(line.parse(text, BY_FLAG, "")).options.render({}), dict)
    except ChatError as error:
        assert str(error) and "\n" not in str(error)


@settings(max_examples=600)
@given(st.lists(TEXT, max_size=3), st.sampled_from(["prefill", "regex"]))
def test_quoted_values_round_trip_even_when_escaped_in_pieces(pieces, key):
    quoted = "".join(line.escape(piece, with_escapes=key == "prefill") for piece in pieces)
    parsed = line.parse(f'--{key} "{quoted}" --once', BY_FLAG, "")
    assert render(Arguments(parsed).options.values[key], {}) == "".join(pieces) and "once" in parsed.values


@pytest.mark.parametrize("unit", ["(", "{{", "{{ '", '{% "a" ', "[\\"])
def test_the_longest_line_of_unclosed_brackets_parses_and_a_longer_one_is_refused(unit):
    assert line.split(unit * (line.MAX_LINE // len(unit) // 2 * 2))
    with pytest.raises(ChatError, match="Put long text in a variable"):
        line.split(unit * (line.MAX_LINE + 1))
