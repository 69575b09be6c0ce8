import pytest
from support.markup import formulas, rendered, tags, text_of

SUM = "a\n+ b\n- c\n=\n1. d"


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("It is $5 while $x^2$ grows", ["x^2"]),
        (r"Solve $ 2x + 1 = 5 $ for $ x $, so \( x = 2 \).", ["2x + 1 = 5", "x", "x = 2"]),
        ("The $n$th term of $a_1 * a_2 * a_3$, for $x,$ and $5$.", ["n", "a_1 * a_2 * a_3", "x,", "5"]),
        ("设$x$为整数，则$2x$是偶数", ["x", "2x"]),
        (r"It costs $\$5$, or $$\$10$$ for two.", [r"\$5", r"\$10"]),
        (r"**Answer: $\boxed{4}$**", [r"\boxed{4}"]),
        (r"The answer is \boxed{\frac{1}{2}}.", [r"\boxed{\frac{1}{2}}"]),
        ("So $$ E = mc^2 $$ and $$F=ma$$, or \\[ x \\].", ["E = mc^2", "F=ma", "x"]),
        (
            "\\begin{align*}\na &= b \\\\[2pt]\n+ c\n\\end{align*}",
            ["\\begin{align*}\na &= b \\\\[2pt]\n+ c\n\\end{align*}"],
        ),
        ("Then:\n\n\\[\nx = 1\n\n+ 2\n\\]\n\nDone.", ["x = 1\n\n+ 2"]),
        ("$$\nx\n$$\n\nand\n\n$$\ny\n$$", ["x", "y"]),
    ],
)
def test_formulas_are_found_and_drawn(text, found):
    page = rendered(text)
    assert formulas(page) == found and len(list(page.iter("math"))) == len(found)
    assert not tags(page) & {"ul", "em", "br"}


@pytest.mark.parametrize(("opener", "closer"), [("\\[", "\\]"), ("$$", "$$")])
@pytest.mark.parametrize(
    ("before", "margin", "blocks"),
    [
        ("", "", {"p"}),
        ("Add them:\n", "", {"p"}),
        ("Add them: ", "", {"p"}),
        ("1. Add them:\n   ", "   ", {"ol", "li"}),
        ("1. Add them:\n", "", {"ol", "li"}),
        ("- Steps\n  - Add them:\n\n    ", "    ", {"ul", "li", "p"}),
        ("> ", "> ", {"blockquote", "p"}),
    ],
)
def test_lines_of_a_display_formula_are_not_lists_or_underlines(opener, closer, before, margin, blocks):
    page = rendered(before + f"{opener}\n{SUM}\n{closer}".replace("\n", f"\n{margin}") + "\n\n# Next")
    assert formulas(page) == [SUM]
    assert {tag for tag in tags(page) if tag[0] != "m"} == blocks | {"span", "code", "h1"}


def test_a_formula_that_is_still_open_shows_as_its_source():
    page = rendered(f"Add them:\n\\[\n{SUM}")
    assert formulas(page) == [SUM] and tags(page) == {"p", "code"}


@pytest.mark.parametrize(
    "text",
    [
        "Luigi's ($$) is cheaper than Le Coq ($$$) or Noma ($$$$), and so is Joe's ($$).",
        "Cheap ($) or dear ($), from $ to $$$, $$ to $$, or $-$$.",
        "From $5-$10, $5/$10 or 5$ to 10$, $ 5 - $ 6, or $5 (in US$).",
        "export PATH=$HOME/bin:$PATH",
        'cp $dir/$file ${A}${B} $(pwd)/$(date) "$1" "$2" $? $@',
        "kill $$; x=1; echo $$ or $ export A=1 && echo $ done",
        "Use df$a + df$b, or ^foo$ and ^bar$.",
        "价格是$5，另一个是$10。",
    ],
)
def test_prices_and_shell_variables_stay_as_written(text):
    page = rendered(text)
    assert tags(page) == {"p"} and text_of(page).strip() == text


def test_price_bands_on_different_lines_do_not_swallow_what_is_between_them():
    page = rendered("Price: $$\n- Italian food\n- Price: $$\n\n$$\n\n## Thai\n\n$$")
    assert formulas(page) == [] and {"li", "h2"} <= tags(page)


def test_escaped_brackets_around_a_citation_or_an_index_are_not_maths():
    assert (
        text_of(rendered(r"See \[1\], \[citation needed\] and a\[i\].")).strip()
        == "See [1], [citation needed] and a[i]."
    )
