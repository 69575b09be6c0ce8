import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.markup import parse, rendered, streamed, text_of

from mlx_notebook.notebook.views.html_stream import HtmlStream
from mlx_notebook.notebook.views.markdown import render_markdown

PIECES = [
    "\n",
    "\n\n",
    "\r\n",
    "word ",
    "🙂",
    "- ",
    "1. ",
    "2",
    "> ",
    "# ",
    "```",
    "~~~",
    "    ",
    "  ",
    "**",
    "$",
    "$$",
]
PIECES += ["|a|b|\n", "|-|-|\n", "---", "===", "[x]", "[x]: http://a.example", "\\[", "\\]", "<div>", "`", "\u00a0"]
PIECES += ["$$\n", "\\[\n", "\n\\]", "x = 1", "+ ", "\\begin{align}", "\\end{align}", "مرحبا "]


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.attributes += [(name, value or "") for name, value in attributes]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "text",
    [
        "<div>hi</div>",
        "<img src=x onerror=alert(1)>",
        "[a](javascript:alert(1)) <javascript:alert(1)> [b](data:text/html,x) [c](/api/x)",
        "$5 or $10, $3,$4 and US$7",
        "&lt;script&gt; <script>alert(1)</script>",
    ],
)
def test_markup_and_prices_stay_text(text):
    page = Tags(render_markdown(text))
    assert page.names == {"p"} and page.text.strip() == text


@pytest.mark.parametrize(
    "text",
    [
        '![a"><img src=x>](http://a.example/x.png)',
        r"$\href{javascript:alert(1)}{x}$ $\text{<img src=x>}$ $\style{background:url(http://a.example)}{x}$",
        '```"><img src=x>\n</code><img src=x>\n```',
        "```html\n<img src=x>\n```",
        r"$$\frac{<img src=x>$$",
    ],
)
def test_nothing_loads_or_runs(text):
    page = Tags(render_markdown(text))
    assert not {"img", "script", "svg", "iframe", "object", "embed", "link"} & set(page.names)
    assert not [name for name, _ in page.attributes if name in ("onload", "onerror")]
    assert not [value for name, value in page.attributes if name == "src" or "javascript:" in value or "url(" in value]


def on_screen(element):
    """Its text, with the number that a browser puts before each item of an ordered list."""
    for items in element.iter("ol"):
        number = int(items.get("start", 1))
        for item in items:
            number = int(item.get("value", number))
            item.text, number = f" {number} {item.text or ''}", number + 1
    return text_of(element)


def content(text):
    return re.findall(r"\d+|[^\W\d_]+|[$€£&]", text)


NUMBERS = st.integers(0, 3000).map(str)
WORDS = st.sampled_from(["is", "total", "x", "Tom & Ann", "&lt;", "&amp;", "&#36;", "<b>", "**cost**", "`a`", "更多"])
SIGNS = st.sampled_from(["+", "-", "=", "×", "x", "*", "/", "to", "or", ",", "(", ")", "~"])
ENDS = st.sampled_from(["\n", "\n\n", "\n    ", "\n\n    ", "\n- ", "\n> ", "\n## "])
STYLES = ["${}", "{}$", "{} $", "$ {}", "US${}", "{} €", "£{}"]


@st.composite
def prose(draw):
    """Lines of words and sums, with prices in one style, as a model keeps to one."""
    price = st.builds(draw(st.sampled_from(STYLES)).format, NUMBERS)
    line = st.lists(st.tuples(price | NUMBERS | WORDS, SIGNS | WORDS).map(" ".join), min_size=1, max_size=4).map(
        " ".join
    )
    starts = ENDS | NUMBERS.map("\n{}. ".format)
    return "".join(draw(st.lists(st.tuples(starts, line).map("".join), min_size=1, max_size=5)))


@settings(max_examples=400)
@given(prose())
def test_numbers_words_and_currency_signs_all_reach_the_screen(text):
    assert content(on_screen(parse(render_markdown(text)))) == content(text)


@pytest.mark.parametrize(
    "text", ["3. c\n2. b\n1. a", "1. a\n1. b\n\n7. c", "5 $ + 3 $ = 8 $", "&lt;", "``` print(1)\nx\n```"]
)
def test_what_markdown_would_change_is_kept(text):
    assert content(on_screen(rendered(text))) == content(text)


@pytest.mark.parametrize("text", [r"C:\Users\_x\*.txt", ">>> f(2)"])
def test_a_path_and_pythons_prompt_stay_as_written(text):
    assert text_of(rendered(text)).strip() == text


@pytest.mark.parametrize("indent", ["  ", "    ", "\t"])
def test_code_with_no_fence_keeps_its_indentation(indent):
    code = "def f(x):\n>if x:\n>>return 1\n\n>return 2".replace(">", indent)
    lines = [line.expandtabs(4) for line in text_of(rendered(code)).splitlines() if line]
    assert lines == [line.expandtabs(4) for line in code.splitlines() if line]


def test_tables_code_and_maths():
    assert "table" in Tags(render_markdown("|a|b|\n|-|-|\n|1|2|")).names
    assert "keyword-color" in render_markdown("```python\ndef f(): pass\n```")
    for text in ("It is $5 while $x^2$ grows", r"\(x^2\)", "$$\nx^2\n$$", r"\[ x^2 \]"):
        assert render_markdown(text).count("<msup>") == 1


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_streamed_html_is_the_final_html(pieces):
    assert streamed(pieces) == render_markdown("".join(pieces))


@pytest.mark.parametrize(
    ("start", "piece"), [("", "word "), ("```python\n", "x = 1\n"), ("", "- item\n"), ("", "Text.\n\n")]
)
def test_rendering_work_grows_with_the_text_and_not_its_square(monkeypatch, start, piece):
    from mlx_notebook.notebook.views import markdown

    rendered = []
    monkeypatch.setattr(markdown._parser, "render", lambda text: rendered.append(len(text)) or text)
    totals = []
    for count in (1000, 4000):
        stream = HtmlStream(render_markdown)
        for text in (start, *[piece] * count):
            stream.append(text)
        totals.append(sum(rendered))
        rendered.clear()
    assert totals[1] < 4.5 * totals[0]


def test_a_long_block_keeps_the_line_break_between_its_html_and_its_plain_text():
    stream = HtmlStream(render_markdown)
    first = stream.append("```\n" + "x = 1\n" * 400)
    second = stream.append("y")
    assert "tail" in first and "tail" not in second
    assert first.get("plain", "") + second["plain"] == stream.whole()["plain"] == "\ny"
