import pytest
from support.markup import rendered, text_of


def rows(text):
    return [[text_of(cell) for cell in row] for row in rendered(text).iter("tr")]


@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        ("$P(A|B)$", "P(A|B)"),
        (r"$P(A\|B)$", "P(A|B)"),
        (r"\( |x| + |y| \)", "|x| + |y|"),
        (r"$\|x\|$", r"\|x\|"),
        ("`a || b`", "a || b"),
        (r"`ls \| wc`", "ls | wc"),
        (r"yes \| no", "yes | no"),
        ("one<br>`two`<br/>three", "one\ntwo\nthree"),
        ("the <br> tag", "the <br> tag"),
    ],
)
def test_a_cell_stays_whole_in_the_header_and_the_body(cell, shown):
    assert rows(f"| {cell} | b |\n|---|---|\n| {cell} | d |") == [[shown, "b"], [shown, "d"]]


@pytest.mark.parametrize("cells", [["$", "x", "$"], ["$$", "$5", "$$"], ["`", "tick", "`"], ["$HOME", "", "5$"]])
def test_delimiters_in_different_cells_do_not_join_them(cells):
    assert rows(f"a|b|c\n-|-|-\n| {' | '.join(cells)} |")[1] == cells


def test_rows_that_do_not_fit_the_header_lose_nothing():
    assert rows("| a | b | c |\n|--|--|\n| 1 | 2 | 3 | 4 |\n| 5 |") == [["a", "b", "c"], ["1", "2", "3", "4"], ["5"]]


def test_a_table_may_touch_the_text_around_it_and_sit_in_a_list():
    page = rendered("- Scores:\n  | a | b | c |\n  |:-:|--:|---|\n  | 1 | 2 | 3 |\n  That is all.")
    assert [cell.get("style").removeprefix("text-align:") for cell in page.iter("td")] == ["center", "right", "left"]
    assert page.find("ul/li/table").tail.strip() == "That is all."
