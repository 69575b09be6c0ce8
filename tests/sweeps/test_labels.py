import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_notebook.sweeps.results.labels import LABEL_CHARACTERS, short_labels

START = "You are a careful assistant for a bank. Classify the message. "


@pytest.mark.parametrize(
    ("texts", "labels"),
    [
        (["short", "with examples"], ["short", "with examples"]),
        (
            [f"{START}Be brief.", f"{START}Think first."],
            ["#1 …the message. Be brief.", "#2 …the message. Think first."],
        ),
        ([START, f"{START}Be brief."], ["#1 …the message.", "#2 …the message. Be brief."]),
        ([START, "Label it."], ["#1 You are a careful assistant for…", "#2 Label it."]),
        (["界" * 50 + "是", "界" * 50 + "否"], [f"#1 …{'界' * 16}是", f"#2 …{'界' * 16}否"]),
        (["a b", "a\nb", ""], ["#1 a b", "#2 a b", "#3 (empty)"]),
    ],
)
def test_a_label_shows_where_its_text_differs(texts, labels):
    assert short_labels(texts) == labels


@given(st.lists(st.text("ab \n", max_size=60).map(lambda end: START * (len(end) % 2) + end), min_size=1, max_size=9))
def test_labels_are_short_and_never_the_same(texts):
    labels = short_labels(texts)
    assert len(set(labels)) == len(texts)
    assert all(0 < len(label) <= LABEL_CHARACTERS + 3 and "\n" not in label for label in labels)
