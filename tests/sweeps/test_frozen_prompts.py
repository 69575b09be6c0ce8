"""Frozen prompts, and their files."""

import dataclasses
import json
from collections import Counter
from contextlib import closing
from datetime import date
from pathlib import Path

import pandas as pd
import PIL.Image
import pydantic
import pytest
from support.kernels import run_python
from support.mock_server import MockServer

import mlx_notebook as mn
from mlx_notebook.protocol.key import request_key

FIXTURE = Path(__file__).parents[1] / "fixtures" / "prompt-v1.json"
TRAIN = pd.DataFrame({"text": ["lost card", "late parcel", "stolen card"], "label": list("cpc"), "secret": "s3cret"})
ROWS = [{"text": "my card", "label": "c", "n": 1}, {"text": None, "label": "p", "n": 2}]
EXAMPLES = {"examples": TRAIN, "answer": "{{ label }}"}


class Order(pydantic.BaseModel):
    when: pydantic.PastDate | None
    items: list["Order"] = []


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reloaded(prompt, **options):
    prompt.save("p.json")
    return mn.Prompt.load("p.json", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temp": 0.5, "seed": 3, "samples": 2, "stop": ["{{ '{{' }}", "x"], "think": False, "template_arg": {"a": [1]}},
        {"schema": Order},
        {
            "schema": {
                "$defs": {"a": {"enum": ["x\ny"]}},
                "properties": {"z": {"$ref": "#/$defs/a"}, "a": {"type": "integer"}},
            }
        },
        {"among": ["c", "p"], "shots": 2, "seed": 4, **EXAMPLES},
        {"nearest": True, "shots": 2, **EXAMPLES},
        {"system": "Row {{ n }}", "max_tokens": "{{ n + 5 }}"},
        {"images": [PIL.Image.new("RGB", (3, 2), "red")]},
    ],
)
def test_a_loaded_prompt_sends_the_sweeps_requests_whatever_the_defaults(engine, options):
    Path("rules.txt").write_text("Rule {{ one }}\nRule two")
    mn.configure(top_k=7)
    session = mn.Session("m")
    session.send("Hello")
    runs = session.sweep("{% include 'rules.txt' %}\n{{ text }}", ROWS, **options)
    runs.to_pandas()
    asked = {request_key(call.request) for call in engine.calls[1:]}
    Path("rules.txt").unlink()
    mn.configure(top_k=None, model="other", system="other", max_tokens=1, think=True, base_url="http://127.0.0.1:1/v1")
    prompt, engine.calls = reloaded(runs.freeze()), []
    prompt.sweep(ROWS, samples=options.get("samples", 1)).to_pandas()
    assert {request_key(call.request) for call in engine.calls} == asked
    row = {"text": "my card"} | ({"n": 1} if "system" in options else {})
    assert prompt(**row).partial_text == runs[0].partial_text and request_key(engine.calls[-1].request) in asked
    assert [each["role"] for each in prompt.messages(**row)] == [
        each.role for each in engine.calls[-1].request.messages
    ]
    assert "s3cret" not in Path("p.json").read_text()


def test_a_variant_is_chosen_by_its_label_and_its_values_are_data(engine):
    runs = mn.Session("m").sweep(
        {"a": "A {{ text }}", "b": "B {{ tone }} {{ text }}"}, {"text": list("xyz"), "tone": ["{{ 7 * 7 }}", "calm"]}
    )
    prompt = reloaded(runs.freeze(runs.summary().index[1]))
    assert prompt.messages(text="{{ 1 }}") == [{"role": "user", "content": "B {{ 7 * 7 }} {{ 1 }}"}]
    for wrong, message in ((None, "several variants.*tone and prompt.*'calm', 'b'"), ("c", "no variant 'c'")):
        with pytest.raises(mn.ChatError, match=message):
            runs.freeze(wrong)


def test_its_calibration_holds_on_one_class_and_on_one_message(engine):
    rows = [{"text": f"yes yes yes {'no ' * count}", "label": "no" if count else "yes"} for count in (0, 0, 2, 2)]
    runs = mn.Session("m").sweep("{{ text }}", rows, among=["yes", "no"], calibrate=True)
    prompt = reloaded(runs.freeze())
    assert prompt(text=rows[2]["text"]).probs == runs[2].probs and runs[2].text == "no"
    assert prompt.sweep(rows[2:] * 2, expect=lambda reply, row: reply.text == row["label"]).pass_rate == 1
    with pytest.raises(mn.ChatError, match="own words, examples, history and calibration. Remove calibrate"):
        prompt.sweep(rows, calibrate=True)
    with pytest.raises(mn.ChatError, match="calibrated on m"):
        reloaded(prompt, model="other")
    with pytest.raises(mn.ChatError, match="calibrated without 'maybe'"):
        reloaded(prompt, among=["yes", "maybe"])(text="x")


def test_fields_are_checked_and_the_repr_says_what_it_holds(engine):
    prompt = mn.Session("m").sweep("{{ text }}", ROWS, shots=1, nearest=True, **EXAMPLES).freeze()
    assert repr(prompt) == "<Prompt(text); m; the nearest 1 of 3 examples>"
    with pytest.raises(mn.ChatError, match="'text' is missing and 'txt' is unknown. This prompt's fields are 'text'"):
        prompt(txt="x")
    with pytest.raises(mn.ChatError, match="'text' is missing"):
        prompt.sweep([{"txt": "x"}])
    assert mn.Session().sweep(each=ROWS[:1], using=prompt)[0].text == "my card"


def test_a_file_holds_no_server_and_needs_one_given(monkeypatch):
    monkeypatch.setenv("MY_KEY", "k")
    with closing(MockServer()) as server:
        mn.configure(base_url=server.url, api_key_env="MY_KEY")
        prompt = mn.Session("m").sweep("{{ text }}", ROWS[:1]).freeze()
        mn.configure(base_url=None, api_key_env=None)
        assert prompt(text="a").text == "a" and server.headers[-1]["authorization"] == "Bearer k"
        with pytest.raises(mn.ChatError, match="was on a server"):
            reloaded(prompt)(text="b")
        assert "127.0.0.1" not in (text := Path("p.json").read_text()) and "MY_KEY" not in text
        assert reloaded(prompt, base_url=server.url)(text="c").text == "c"


def tool() -> int:
    """Count."""


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: s.sweep("{{ text }}!", ROWS, tools=[tool]), "tools tool"),
        (lambda s: s.sweep("{{ f(x) }}", {"x": list("abc"), "f": [str.upper, str.lower]}), "`f`, which is code"),
        (lambda s: s.sweep("{{ text }}!", ROWS, model="m{{ n }}"), "its own model"),
        (lambda s: s.sweep("{{ text }}!", ROWS).then("more"), "different conversations"),
        (lambda s: s.sweep("{% include name %}", {"name": [mn.__file__, str(FIXTURE)]}), "its own file"),
        (lambda s: s.sweep("{{ open(name).read(9) }}", {"name": [__file__]}), "sandbox.*'open'"),
        (lambda s: s.sweep("{{ seen[x] }}", {"x": list("ab"), "seen": [Counter()]}), "all of `seen`.*Counter"),
        (lambda s: s.sweep("{{ text }}!", ROWS, shots="{{ n }}", **EXAMPLES), "`n` chooses its examples"),
    ],
)
def test_it_names_what_it_cannot_hold(engine, make, message):
    runs = make(mn.Session("m"))
    with pytest.raises(mn.ChatError, match=message):
        runs.freeze(runs.summary().index[0] if len(runs.summary()) > 1 else None)


def test_only_what_the_template_reads_of_a_value_is_kept(engine):
    @dataclasses.dataclass
    class Shop:
        name: str
        key: str

    values = {
        "shop": [Shop("Acme", "s3cret")],
        "config": [{"tone": "calm", "key": "s3cret"}],
        "table": [TRAIN],
        "small": [TRAIN[["label"]]],
    }
    template = "{{ shop.name }} {{ config['tone'] }} {{ table.label | unique | join }} {{ small }} {{ len(text) }}"
    prompt = reloaded(mn.Session("m").sweep(template, values | {"text": list("ab")}).freeze())
    assert prompt(text="xyz").text == "Acme calm cp label\nc\np\nc 3" and "s3cret" not in Path("p.json").read_text()


@pytest.mark.parametrize(
    "template",
    [
        "{{ config.get('name') }}{{ config.get('absent', 'x') }}",
        "{% if config %}{{ people[0].name }}{{ people[-1]['name'] }}{% endif %}",
        "{% for person in people %}{{ person.name }}{% endfor %}{{ people | length }}",
        "{% set alias = config %}{{ alias.name }}",
        "{{ people | map(attribute='name') | join }}",
    ],
)
def test_what_a_template_does_not_read_stays_out_of_the_file(engine, template):
    config = {"name": "Acme", "key": "s3cret"}
    examples = [{"text": config | {"name": "Other"}, "label": {"city": "Zoë's", "day": date(2020, 1, 2)}}]
    each = {"text": [{"name": "a"}, {"name": "b"}], "config": [config], "people": [[config, config]]}
    runs = mn.Session("m").sweep(template + "{{ text.name }}", each, examples=examples, answer="{{ label }}")
    *_, answer, question = reloaded(runs.freeze()).messages(text={"name": "a"})
    assert (question["content"], answer["content"]) == (runs[0].text, '{"city": "Zoë\'s", "day": "2020-01-02"}')
    assert "s3cret" not in Path("p.json").read_text()


def test_a_column_that_only_one_row_chooses_is_a_field(engine):
    rows = [{"lang": "fr" if n == 1 else "en", "en": "E", "fr": "F", "de": "D"} for n in range(450)]
    assert mn.Session("m").sweep("{{ row.get(lang, '') }}!", rows).freeze()(lang="fr", en="", fr="oui").text == "oui!"


def written(**changes):
    document = {"format": "mlx_notebook.prompt", "version": 1, "template": "{{ text }}", "fields": ["text"]}
    Path("p.json").write_text(json.dumps(document | {"options": {"model": "m"}} | changes))
    return "p.json"


@pytest.mark.parametrize(
    "changes",
    [
        {"template": "{{ text.__class__.__mro__ }}"},
        {"template": "{{ '{0.__class__}'.format(text) }}"},
        {"template": "{{ str.format('{0.__class__}', text) }}"},
        {"template": "{{ [text] | join(attribute='__class__.__name__') }}"},
        {"template": "{{ open('private.txt').read() }}"},
        {"template": "{% include 'private.txt' %}"},
        {"template": "{% include text %}"},
        {"template": "{{ file.read_text() }}", "values": {"file": {"$path": "private.txt"}}},
        {"template": "{{ sorted(['x'], key=file.write_text) }}", "values": {"file": {"$path": "private.txt"}}},
        {"template": "{{ {'bytes': None, 'path': 'private.png'} }}"},
        {"template": "{{ (d - d).tofile('private.txt') }}", "values": {"d": {"$numpy.datetime64": ["2020-01-01"]}}},
        {"options": {"model": "m", "image": ["private.png"]}},
        {"option_templates": {"images": "private.png"}},
        {"option_templates": {"base_url": "http://127.0.0.1:1"}},
        {"options": {"model": "m", "images": ["private.png"]}},
        {"options": {"model": "m", "base_url": "http://127.0.0.1:1"}},
        {
            "examples": {
                "answer": "{% include 'private.txt' %}",
                "shots": None,
                "nearest": False,
                "rows": [{"text": "a"}],
            }
        },
    ],
)
def test_a_file_from_someone_else_reaches_nothing(engine, changes):
    Path("private.txt").write_text("private")
    PIL.Image.new("L", (2, 2)).save("private.png")
    for use in (lambda prompt: prompt(text="private.txt"), lambda prompt: prompt.sweep([{"text": "private.txt"}])):
        with pytest.raises(mn.ChatError):
            use(mn.Prompt.load(written(**changes)))
    assert not engine.calls and Path("private.txt").read_text() == "private"


def test_an_image_that_a_field_names_is_read(engine):
    PIL.Image.new("L", (2, 3)).save("a.png")
    reloaded(mn.Session("m").sweep("What?", [{"path": "a.png"}], images="{{ path }}").freeze())(path="a.png")
    assert engine.calls[-1].request.messages[0].images[0].height == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"format": "x"}, "not a saved prompt"),
        ({"template": 1}, "damaged"),
        ({"exmaples": 1}, "exmaples"),
    ],
)
def test_a_damaged_file_is_refused_and_never_replaced(engine, changes, message):
    prompt = mn.Prompt.load(written())
    with pytest.raises(mn.ChatError, match=message):
        mn.Prompt.load(written(**changes))
    with pytest.raises(mn.ChatError, match="left alone"):
        prompt.save("p.json")


def test_the_first_format_opens_whole_and_is_written_again_as_it_was(engine):
    prompt = mn.Prompt.load(FIXTURE)
    assert [each["content"] for each in prompt.messages(text="card?")] == [
        *("Be brief.", "Hello", "Hi", "Rules é\ncalm: lost card", "c", "Rules é\ncalm: card?")
    ]
    # The scripted scores are -9 and -10, and their offsets -25/3 and -9.
    assert prompt(text="card?").probs == pytest.approx({"c": 0.7914, "p": 0.2086}, abs=1e-4)
    prompt.save("p.json")
    assert Path("p.json").read_text() == FIXTURE.read_text()


@pytest.mark.slow
def test_another_process_gives_the_same_replies_with_no_ipython(tiny):
    rows = [{"text": text} for text in ("a card", "the parcel", "what", "lost it")]
    runs = mn.Session(tiny).sweep(
        "Q: {{ text }}", rows, among=["c", "p"], calibrate=True, shots=2, nearest=True, **EXAMPLES
    )
    runs.freeze().save("p.json")
    program = f"""
import json, sys
sys.modules["IPython"] = sys.modules["ipywidgets"] = None
import mlx_notebook as mn
print(json.dumps([mn.Prompt.load("p.json")(**row).probs for row in {rows!r}]))
"""
    assert json.loads(run_python(program).stdout) == [pytest.approx(reply.probs, abs=1e-4) for reply in runs]
