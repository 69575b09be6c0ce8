"""Dicts as schemas, and the limits on every kind of constraint."""

import json

import pytest

import mlx_notebook as mn
from mlx_notebook.chat.schemas.reading import read_schema
from mlx_notebook.protocol import grammar_trial
from mlx_notebook.protocol.grammar import grammar

NUMBER = {"type": "integer"}


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def chain(length, link=lambda reference: object_of(next=reference)):
    definitions = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length - 1)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length - 1}": NUMBER}}


def nested(depth, wrap):
    schema = NUMBER
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def grammar_of(schema):
    read = read_schema(schema)
    return grammar(read.enforced or read.text, None, ())


VERDICT = object_of(ok={"type": "boolean"})


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "verdict", "strict": True, "schema": VERDICT},
        {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}},
        {"format": {"type": "json_schema", "name": "verdict", "schema": VERDICT}},
        {"type": "function", "function": {"name": "verdict", "description": "", "parameters": VERDICT}},
        {"name": "verdict", "input_schema": VERDICT},
    ],
)
def test_a_wrapper_is_unwrapped(wrapper):
    assert read_schema(wrapper).text == json.dumps(VERDICT)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "string", "age": "int"}, "The schema constrains nothing: 'name' is not"),
        ({"customer": NUMBER, "items": {"type": "array"}}, "'customer' is not"),
        ({"title": "Person", "description": "Someone"}, "it has no type"),
        ({"type": "object", "propertys": {"age": NUMBER}}, "Did you mean properties"),
        (object_of(home={"street": "string"}), "the field 'home' constrains nothing"),
        ({"name": "verdict", "schema": {"ok": "bool"}}, "'ok' is not"),
    ],
)
def test_a_dict_that_constrains_nothing_is_refused(engine, schema, message):
    with pytest.raises(mn.ChatError, match=message):
        mn.Session("m").send("q", schema=schema)


def test_the_empty_schema_is_any_json_and_says_so(engine):
    with pytest.warns(RuntimeWarning, match="any JSON"):
        assert mn.Session("m").send("[1]", schema={}).value == [1]


def test_a_schema_that_needs_no_rewrite_is_enforced_as_given():
    schema = object_of(anything={}, note={"description": "Free"}, format={"type": "string", "x-order": 1, "unit": "m"})
    assert read_schema(schema).enforced is None


def test_properties_with_no_type_describe_an_object(tiny):
    schema = {"properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}
    runs = mn.Session(tiny).sweep("Hi", samples=4, temp=5, max_tokens=20, schema=schema)
    assert list(runs.to_pandas().value) == [{"ok": 1}] * 4


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"type": "array", "items": NUMBER, "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [NUMBER, {"type": "number"}]}, "may overlap"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_field(field, cause):
    fine = {"oneOf": [NUMBER, {"type": "null"}]}
    schema = object_of(first=fine, order={"$ref": "#/$defs/Order"}, last=fine)
    with pytest.raises(mn.ChatError, match=f"for the field 'order.part': .*{cause}"):
        grammar_of(schema | {"$defs": {"Order": object_of(part=field)}})


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: {"schema": chain(1000)}, r"\$refs longer than the limit of 200"),
        (lambda: {"schema": object_of(**{f"p{at}": NUMBER for at in range(5000)})}, "one object is 2,000"),
        (lambda: {"schema": {"properties": {f"p{at}": NUMBER for at in range(1001)}}}, "optional .* is 1,000"),
        (lambda: {"schema": nested(5000, lambda inner: {"items": inner})}, "120 levels"),
        (lambda: {"schema": nested(40, lambda inner: {"anyOf": [inner, inner]})}, "1,000,000 characters"),
        (lambda: {"schema": {"enum": list(range(10**6))}}, "1,000,000 characters"),
        (lambda: {"choice": [str(number) for number in range(20_001)]}, "20,000 different"),
        (lambda: {"choice": ["a" * 500_001]}, "500,000 characters"),
        (lambda: {"regex": "a" * 200_001}, "200,000 characters"),
    ],
)
def test_a_constraint_past_a_limit_is_refused_before_any_request(engine, make, limit):
    with pytest.raises(mn.ChatError, match=limit):
        mn.Session("m").send("q", **make())
    assert not engine.calls


def test_the_longest_chain_and_a_recursive_schema_work(tiny):
    assert mn.Session(tiny).send("Hi", schema=chain(200), max_tokens=10).text == '{"next": {'
    assert grammar_of({"type": "array", "items": {"$ref": "#"}})


def test_a_grammar_that_crashes_the_compiler_spares_this_process():
    with pytest.raises(mn.ChatError, match="crashed"):
        grammar(json.dumps(chain(3000)), None, ())


def test_a_short_constraint_that_is_costly_to_compile_is_stopped(monkeypatch):
    doubling = chain(40, lambda reference: object_of(**dict.fromkeys("ab", reference | {"minProperties": 0})))
    monkeypatch.setattr(grammar_trial, "MAX_CPU_SECONDS", 0.2)
    with pytest.raises(mn.ChatError, match=r"limit of 0\.2 s"):
        grammar_of(doubling)
    monkeypatch.undo()
    monkeypatch.setattr(grammar_trial, "MAX_MEGABYTES", 40)
    with pytest.raises(mn.ChatError, match=r"--regex .* limit of 40 MB"):
        grammar(None, "(a{1000}){1000}", ())


def test_a_sweep_tries_a_bad_schema_only_for_its_first_row(tiny, monkeypatch):
    trials = []
    monkeypatch.setattr("mlx_notebook.protocol.grammar.errors_of", lambda grammars: trials.append(1) or ["No"])
    table = mn.Session(tiny).sweep("{{ n }}", {"n": range(5)}, schema={"const": "in no other test"}).to_pandas()
    assert all("cannot be enforced: No" in error for error in table.error)
    assert len(trials) == 2  # One finds the fault, and one its field.


def test_a_refusal_is_forgotten_in_time_since_its_cause_may_have_passed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(grammar_trial, "MAX_MEGABYTES", 0)
        with pytest.raises(mn.ChatError, match="limit of 0 MB"):
            grammar_of({"const": "refused once"})
    monkeypatch.setattr("mlx_notebook.protocol.grammar._REFUSAL_SECONDS", 0)
    assert grammar_of({"const": "refused once"})


def test_a_regex_with_large_upper_bounds_has_a_trial(monkeypatch):
    monkeypatch.setattr("mlx_notebook.protocol.grammar.errors_of", lambda grammars: ["Tried"])
    with pytest.raises(mn.ChatError, match="Tried"):
        grammar(None, "(a{0,9999}b?){0,9999}", ())


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "object", "name": "string", "age": "int"}, "'name' is not a JSON Schema keyword"),
        (object_of(kind={"type": "string", "enums": ["a"]}), "field 'kind' has 'enums'.* Did you mean enum"),
        ({"type": "integer", "minimun": 1}, "Did you mean .?minimum"),
        ({"type": "string", "max_length": 9}, "Did you mean .?maxLength"),
        (object_of(age={"type": "integer", "min": 0}), "field 'age' has 'min'.* Did you mean minimum"),
        ({"type": "string", "max": 9}, "Did you mean maxLength"),
        ({"type": "array", "min": 1}, "Did you mean minItems"),
        ({"type": "number", "lt": 9}, "Did you mean exclusiveMaximum"),
        ({"type": "string", "regex": "a+"}, "Did you mean pattern"),
        ({"type": "string", "options": ["a"]}, "Did you mean enum"),
        (object_of(home=object_of(age="integer")), "field 'home.age' is 'integer', which is no schema. Write it like"),
        ({"age": int}, "cannot be written as JSON.* pydantic model, or a dict like"),
    ],
)
def test_a_misspelt_keyword_is_not_passed_over(schema, message):
    with pytest.raises(mn.ChatError, match=message):
        read_schema(schema)


def test_other_tools_annotations_are_not_taken_for_misspellings():
    extras = {"name": "Order", "propertyOrdering": ["n"], "enumNames": [], "strict": True, "unit": "kg", "label": "N"}
    extras["options"] = {"hidden": True}
    assert read_schema({"type": "integer", "minimum": 0, "min": 0}).enforced is None
    assert read_schema(object_of(n=NUMBER | extras) | extras).enforced is None
