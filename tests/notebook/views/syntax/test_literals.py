import pytest
from support.markup import rendered, tags, text_of


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4, a*b*c, (a+b)*(c+d)*(e) and 2 * 3 * 4",
        "x**2 + y**2 and a**b + c**d",
        "__init__, __init__.py, obj.__dict__ and __init_subclass__()",
        "snake_case_name, coef_ and self._cache or intercept_",
        "f(*args, **kwargs) and g(*args, **kwargs) give x**2",
        "*.py, *.*, src/**/*.js, **/*.ts, test_* and *_test.go or logs/*",
        'Fill in "____" and "____".',
        r"C:\Users\me\.ssh, \\server\share and \d+\.\d+",
        "a[i](x), m[0][1] and ~5 to ~10",
        "面积是2*3*4，文件是*.py和*.txt",
    ],
)
def test_text_that_is_not_markup_stays_as_written(text):
    page = rendered(text)
    assert tags(page) == {"p"} and text_of(page).strip() == text


@pytest.mark.parametrize(
    ("text", "tag", "marked"),
    [
        ("**Note:** it is (**very**) good, **a**/**b**", "strong", ["Note:", "very", "a", "b"]),
        ("*One*, _two words_ and ***three***.", "em", ["One", "two words", "three"]),
        ("__two words__ and **__init__** or **.NET**", "strong", ["two words", "__init__", ".NET"]),
        ("**A**rtificial **I**ntelligence is **2*3*4**", "strong", ["A", "I", "2*3*4"]),
        ("**注意：**这是**“重点”**内容，用Python**很好**", "strong", ["注意：", "“重点”", "很好"]),
        ("See [the [1] docs](https://a.example/a_(b)) and ![a cat](http://a.example).", "a", ["the [1] docs", "a cat"]),
        (r"1\. \*not this\* but *this*", "em", ["this"]),
    ],
)
def test_markup_still_works(text, tag, marked):
    page = rendered(text)
    assert [text_of(element) for element in page.iter(tag)] == marked and "\\" not in text_of(page)


def test_deep_nesting_drops_no_text():
    text = "".join(f"{'  ' * depth}- item{depth}\n" for depth in range(14)) + "\nend"
    assert text_of(rendered(text)).replace("-", "").split() == [*(f"item{depth}" for depth in range(14)), "end"]
