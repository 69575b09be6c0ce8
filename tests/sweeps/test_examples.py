"""Examples as earlier exchanges, from Python and from cells."""

import pandas as pd
import PIL.Image
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors
from support.needs import REPOSITORY

import mlx_notebook as mn
from mlx_notebook.sweeps.prompts import example_table

TRAIN = pd.DataFrame(
    {"text": ["my card is lost", "where is my parcel", "card was stolen", "parcel is late"], "label": list("cpcp")}
)


def sent(engine, template="Q: {{ text }}", each=({"text": "a lost card"},), session=None, **options):
    """Each row's messages, in row order."""
    runs = (session or mn.Session("m")).sweep(template, each, **{"examples": TRAIN, "answer": "{{ label }}"} | options)
    frame = runs.to_pandas(details=True)
    assert frame.error.isna().all(), frame.error.tolist()
    by_ids = {tuple(" ".join(call.contents).encode()): call.contents for call in engine.calls}
    return [by_ids[tuple(reply.prompt_ids)] for reply in runs]


def test_all_are_shown_in_order_after_the_history_and_stay_out_of_it(engine):
    session = mn.Session("m", system="s")
    session.add("user", "before")
    [messages] = sent(engine, session=session)
    assert messages == ["s", "before", *(x for t, a in TRAIN.values for x in (f"Q: {t}", a)), "Q: a lost card"]
    assert [message.role for message in engine.calls[0].request.messages[2:4]] == ["user", "assistant"]
    session.sweep("{{ text }}", [{"text": "x"}], examples=TRAIN, answer="{{ label }}").then("more").to_pandas()
    assert engine.calls[-1].contents == ["s", "before", "x", "x", "more"]


def test_shots_are_drawn_once_by_the_seed_even_with_among_and_samples(engine):
    rows = [{"text": "x"}, {"text": "y"}]
    first, second = sent(engine, each=rows, shots=2, among=["c", "p"], seed=1)
    assert first[:-1] == second[:-1] and first[:-1:2] == ["Q: where is my parcel", "Q: parcel is late"]
    assert {tuple(each[:-1]) for each in sent(engine, each=rows, shots=2, seed=1, samples=3, temp=1)} == {
        tuple(first[:-1])
    }
    assert len({tuple(sent(engine, shots=2, seed=seed)[0]) for seed in range(6)}) > 2


@pytest.mark.parametrize("nearest", [False, True])
def test_no_row_is_shown_itself_or_its_own_message(engine, nearest):
    table = pd.concat([TRAIN, TRAIN.assign(label="other")])
    for messages in sent(engine, each=table, examples=table, nearest=nearest):
        assert messages.count(messages[-1]) == 1 and len(messages) == 13


def test_the_nearest_are_those_of_a_reference_search_with_the_likest_last(engine):
    tickets = pd.read_csv(REPOSITORY / "notebooks" / "tickets.csv")
    train, dev = tickets[:40], tickets[40:48]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 3), sublinear_tf=True).fit(train.text)
    search = NearestNeighbors(metric="cosine").fit(vectorizer.transform(train.text))
    expected = search.kneighbors(vectorizer.transform(dev.text), 3, return_distance=False)
    long = "These fixed words are in every message. " * 9 + "{{ text }}"
    found = sent(engine, long, dev, examples=train, answer="{{ text }}", shots=3, nearest=True)
    assert [messages[1::2] for messages in found] == [train.text[places[::-1]].tolist() for places in expected]


def test_nearest_needs_no_spaces(engine):
    examples = [
        {"text": text, "label": text} for text in ("我的包裹在哪里", "我的银行卡丢了", "พัสดุของฉันอยู่ที่ไหน", "บัตรของฉันหาย")
    ]
    rows = [{"text": "银行卡被偷了"}, {"text": "พัสดุมาช้า"}]
    found = sent(engine, each=rows, examples=examples, shots=1, nearest=True)
    assert [messages[1] for messages in found] == ["我的银行卡丢了", "พัสดุของฉันอยู่ที่ไหน"]


def test_the_search_never_sees_the_answer_and_its_index_is_built_once(engine, monkeypatch):
    def counted(texts):
        built.append(list(texts))
        return index(built[-1])

    built, index = [], example_table.TextIndex
    monkeypatch.setattr(example_table, "TextIndex", counted)
    sent(engine, ["A {{ row['te' + 'xt'] }}", "B {{ text }}"], TRAIN, shots=1, nearest=True)
    assert built == [TRAIN.text.tolist()]


def test_the_table_the_shots_and_nearest_can_vary(engine):
    each = {"text": ["lost card"] * 3, "t": {"all": TRAIN, "none": None}, "k": [0, 1], "near": [False, True]}
    found = sent(engine, each=each, examples="{{ t }}", shots="{{ k }}", nearest="{{ near }}")
    assert [messages[:-1:2] for messages in found[:8]] == [
        [],
        [],
        ["Q: card was stolen"],
        ["Q: my card is lost"],
        *[[]] * 4,
    ]


def test_an_example_has_its_own_image(engine, tmp_path):
    for shade in range(2):
        PIL.Image.new("L", (4 + shade, 4)).save(tmp_path / f"{shade}.png")
    examples = [{"path": str(tmp_path / "1.png"), "label": "wide"}]
    sent(engine, "What?", [{"path": str(tmp_path / "0.png")}], examples=examples, images="{{ path }}")
    assert [[image.width for image in each.images] for each in engine.calls[0].request.messages] == [[5], [], [4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "{{ text }} {{ tone }}"}, "no column 'tone'.*'text', 'label'"),
        ({"answer": "{{ tone }}"}, "no column 'tone'"),
        ({"answer": "{{ lable }}"}, "no column 'lable'"),
        ({"answer": None}, "needs an answer"),
        ({"examples": None}, "answer is for examples"),
        ({"examples": TRAIN[:0]}, "no rows"),
        ({"examples": ["a"]}, "takes a table"),
        ({"examples": TRAIN.assign(label=["a", None, "b", "c"])}, "Example 1 has an empty answer"),
        (
            {"examples": TRAIN.assign(label=["a", None, "b", "c"]), "nearest": True, "shots": 1},
            "Example 1 has an empty",
        ),
        ({"shots": -1}, "shots must be"),
        ({"template": "Hi"}, "none of the examples' columns"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(engine, options, message):
    with pytest.raises(mn.ChatError, match=message):
        sent(engine, each=[{"text": "x", "tone": "calm"}], **options)
    assert not engine.calls


def test_send_says_that_its_text_is_no_template(engine):
    with pytest.raises(mn.ChatError, match="needs a template.*sweep"):
        mn.Session("m").send("x", examples=TRAIN)
