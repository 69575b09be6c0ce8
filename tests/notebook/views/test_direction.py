import pytest
from support.markup import parse, rendered

from mlx_notebook.notebook.views import html

ARABIC, HEBREW = "هذه لغة برمجة سهلة.", "זוהי שפת תכנות קלה."


def directions(page):
    return [(element.tag, element.get("dir")) for element in page.iter() if "dir" in element.attrib]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ARABIC}\n\nIn English.\n\n## {HEBREW}", [("p", "rtl"), ("h2", "rtl")]),
        (f"**Python** {ARABIC}", [("p", "rtl")]),
        ("مرحبا is the word for hello.", []),
        ("اكتب `for x in range of things`", [("p", "rtl"), ("code", "ltr")]),
        (f"1. {ARABIC}\n2. Python 3.\n3. 42", [("ol", "rtl"), ("span", "ltr")]),
        (f"- One two three four five.\n- {HEBREW}", [("span", "rtl")]),
        (f"> {HEBREW}", [("blockquote", "rtl")]),
        (f"| {ARABIC} | Name |\n|-|-|\n| 1 | {ARABIC} |", [("table", "rtl"), ("th", "ltr")]),
        (f"- {ARABIC}\n  ```\n  x = 1\n  ```", [("ul", "rtl"), ("div", "ltr")]),
    ],
)
def test_a_block_runs_the_way_that_most_of_its_words_do(text, expected):
    assert directions(rendered(text)) == expected


def test_plain_text_has_a_direction_for_each_line():
    text = f"First\n{ARABIC}\n\n{HEBREW}\nLast"
    page = parse(html.plain(text))
    assert [block.text.strip() for block in page.iterfind(".//*[@dir='rtl']")] == [ARABIC, HEBREW]
    assert "".join(page[0].itertext()) == text
