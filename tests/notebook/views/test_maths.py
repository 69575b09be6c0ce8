import pytest
from support.markup import parse, tags, text_of

from mlx_notebook.notebook.views.maths import render_maths


def drawn(element):
    return "".join(element.itertext()).replace("\xa0", " ")


@pytest.mark.parametrize(
    ("latex", "rows"),
    [
        (r"\begin{aligned} a &= b \\[2pt] &+ c \end{aligned}", [["a", "=b"], ["", "+c"]]),
        (r"\begin{alignat}{2} a &= b \end{alignat}", [["a", "=b"]]),
        (r"\begin{equation}\begin{split} a &= b \\ c &= d \end{split}\end{equation}", [["a", "=b"], ["c", "=d"]]),
        (r"\boxed{\begin{aligned} a &= b \\ c &= d \end{aligned}}", [["a", "=b"], ["c", "=d"]]),
        (r"\begin{gather*} a \\ b \end{gather*}", [["a"], ["b"]]),
        (r"f = \begin{cases} 1 & x > 0 \\ 0 & \text{else} \end{cases}", [["1", "x>0"], ["0", "else"]]),
        (r"\begin{bmatrix} 1 & 2 \\ 3 & 4 \end{bmatrix}", [["1", "2"], ["3", "4"]]),
        (r"a &= b \\ c &= d", [["a", "=b"], ["c", "=d"]]),
        (r"x = 1 \\ y = 2", [["x=1"], ["y=2"]]),
    ],
)
def test_rows_and_columns_are_laid_out(latex, rows):
    assert [list(map(drawn, row)) for row in parse(render_maths(latex, True)).iter("mtr")] == rows


@pytest.mark.parametrize(
    ("latex", "text"), [("50% + x", "50%+x"), (r"\text{\$5 or 5\%}", "$5 or 5%"), (r"a \& b", "a&b")]
)
def test_signs_that_are_special_to_tex_are_kept(latex, text):
    page = parse(render_maths(latex, False))
    assert drawn(page.find(".//math")) == text and text_of(page) == latex


@pytest.mark.parametrize("latex", [r"\frac{1}{", r"\newcommand{\a}{xx}\a\a"])
def test_what_cannot_be_drawn_shows_as_its_source(latex):
    page = parse(render_maths(latex, False))
    assert tags(page) == {"code"} and text_of(page) == latex
