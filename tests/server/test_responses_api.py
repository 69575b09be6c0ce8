"""/v1/responses through the real `openai` client."""

import base64
import io

import openai
import pytest
from PIL import Image
from pydantic import BaseModel

ADD = {"type": "function", "name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}, "strict": False}


def outline(response):
    items = [(item.type, getattr(item, "arguments", None)) for item in response.output]
    return response.status, response.output_text, items, response.usage.output_tokens


@pytest.mark.parametrize(
    ("text", "parameters", "expected"),
    [
        ("Hm.|||one two", {}, ("completed", "one two", [("reasoning", None), ("message", None)], 3)),
        (
            'Wait. CALL add {"a": 1}',
            {"tools": [ADD]},
            ("completed", "Wait.", [("message", None), ("function_call", '{"a": 1}')], 1),
        ),
        ("one two three", {"max_output_tokens": 2}, ("incomplete", "one two", [("message", None)], 2)),
    ],
)
def test_a_stream_adds_up_to_the_whole_response(engine, client, text, parameters, expected):
    whole = client.responses.create(model="m", input=text, **parameters)
    type(whole).model_validate(whole.to_dict())
    engine.pause = 0.005
    with client.responses.stream(model="m", input=text, **parameters) as stream:
        events = list(stream)
    assert outline(whole) == outline(events[-1].response) == expected and events[-1].type == f"response.{expected[0]}"
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == expected[1]
    assert [each.sequence_number for each in events] == list(range(len(events)))


def test_an_output_goes_back_as_input_and_makes_the_request_of_a_chat(engine, client):
    question = {"role": "user", "content": 'Wait. CALL add {"a": 1}'}
    first = client.responses.create(model="m", instructions="Be brief.", input=[question], tools=[ADD])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}
    items = [question, *first.output, result]
    assert client.responses.create(model="m", instructions="Be brief.", input=items, tools=[ADD]).output_text == "7"
    call = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [{"role": "system", "content": "Be brief."}, question]
    messages += [{"role": "assistant", "content": "Wait.", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "call00001", "content": "7"}]
    tool = {"type": "function", "function": {"name": "add", "parameters": ADD["parameters"]}}
    client.chat.completions.create(model="m", messages=messages, tools=[tool])
    assert engine.calls[1].request == engine.calls[2].request


def test_a_schema_and_an_image_reach_the_engine(engine, client):
    class Colour(BaseModel):
        name: str

    Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "png")
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
    content = [picture | {"detail": "auto"}, {"type": "input_text", "text": '{"name": "red"}'}]
    response = client.responses.parse(model="m", input=[{"role": "user", "content": content}], text_format=Colour)
    request = engine.calls[0].request
    assert response.output_parsed == Colour(name="red") and '"name"' in request.options.schema
    assert [(image.width, image.height) for image in request.messages[0].images] == [(3, 2)]


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input"),
    ],
)
def test_a_refusal_names_the_parameter_as_the_client_wrote_it(engine, client, parameters, name):
    with pytest.raises(openai.BadRequestError, match=name) as refusal:
        client.responses.create(**{"model": "m", "input": "Hi"} | parameters)
    assert refusal.value.param == name and not engine.calls


def test_a_failure_within_a_stream_is_its_last_event(engine, client):
    engine.pause = 0.02
    events = list(client.responses.create(model="m", input="one two three FAIL", stream=True))
    assert events[-1].type == "response.failed" and "It broke" in events[-1].response.error.message
