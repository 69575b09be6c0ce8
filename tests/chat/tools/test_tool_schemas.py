"""Tools that are only a JSON Schema, and turns that end at their calls."""

import json

import pandas as pd
import pytest

import mlx_notebook as mn

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
BARE = {"name": "math.factorial", "description": "Multiply.", "parameters": NUMBER}
CALL = 'CALL math.factorial {"n": 5}'


@pytest.mark.parametrize(
    "given",
    [
        BARE,
        [{"type": "function", "function": BARE}],
        json.dumps([BARE]),
        [json.dumps(BARE)],
        {"name": "math.factorial", "description": "Multiply.", "input_schema": NUMBER},
        BARE | {"parameters": {"type": "dict", "properties": {"n": {"type": "int"}}, "required": ["n"]}},
        BARE | {"parameters": {"$ref": "#/$defs/Number", "$defs": {"Number": NUMBER}}},
    ],
)
def test_a_schema_in_any_usual_shape_is_shown_and_its_call_ends_the_turn(engine, given):
    reply = mn.Session().send(CALL, tools=given)
    assert [(call.name, call.arguments, call.result) for call in reply.tool_calls] == [
        ("math.factorial", {"n": 5}, None)
    ]
    (asked,) = engine.calls
    assert asked.request.tools[0].to_json()["function"] == BARE and reply.finish_reason == "stop"


def test_a_row_with_no_tools_is_asked_with_none(engine):
    assert mn.Session().send("Hi", tools="[]", max_steps=0).text == "Hi"


def test_with_no_steps_nothing_runs_and_the_session_goes_on(engine, tmp_path):
    def pay():
        raise AssertionError("It ran.")

    session = mn.Session()
    (call,) = session.send("CALL pay {}", tools=[pay], max_steps=0).tool_calls
    assert (call.result, call.error, len(engine.calls)) == (None, None, 1)
    session.save(tmp_path / "session.json")
    assert mn.Session.load(tmp_path / "session.json").send("Next", tools=[]).text == "Next"


def test_a_function_calling_data_set_is_swept_with_each_rows_own_tools(engine, tmp_path):
    names = [f"math.f{number}" for number in range(3)]
    columns = {"name": names, "question": [f'CALL {name} {{"n": 1}}' for name in names]}
    table = pd.DataFrame(columns | {"function": [[BARE | {"name": name}] for name in names]})

    def check(reply, row):
        return [call.name for call in reply.tool_calls] == [row["name"]]

    sweep = mn.Session().sweep("{{ question }}", table, tools="{{ function }}", max_steps=0, expect=check)
    assert sweep.to_pandas()["passed"].tolist() == [True] * 3
    assert sorted(tool.name for call in engine.calls for tool in call.request.tools) == names
    sweep.save(tmp_path / "sweep.json")
    assert [reply.tool_calls[0].name for reply in mn.Sweep.load(tmp_path / "sweep.json")] == names


@pytest.mark.parametrize("tool", [BARE, BARE | {"parameters": {"anyOf": [NUMBER, NUMBER]}}])
def test_a_real_grammar_holds_a_call_to_its_dotted_name_and_its_schema(tiny, tool):
    tool = json.loads(json.dumps(tool).replace('"type": "integer"', '"enum": [5]'))
    (call, *_) = mn.Session(tiny).send("Hi", tools=[tool], require_tool=True, max_tokens=2000).tool_calls
    assert (call.name, call.arguments) == ("math.factorial", {"n": 5})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"parameters": {"city": {"type": "str"}}}, "'city' is not a JSON Schema keyword"),
        ({"args_schema": NUMBER}, 'under "parameters"'),
        ({"parameters": {"properties": {"a": {"type": "string", "choices": ["a"]}}}}, "enum"),
    ],
)
def test_arguments_that_would_go_unenforced_are_refused(engine, fields, words):
    with pytest.raises(mn.ChatError, match=words):
        mn.Session().send("Hi", tools=[{"name": "f", **fields}])


def test_the_annotations_of_data_sets_are_let_through(engine):
    fields = {"a": {"type": "any", "description": "A."}, "b": {"type": "float", "optional": True, "default": 1}}
    tool = BARE | {"parameters": {"type": "dict", "properties": fields | {"c": {"type": "dict"}}, "optional": ["b"]}}
    assert mn.Session().send("Hi", tools=[tool]).text == "Hi"
