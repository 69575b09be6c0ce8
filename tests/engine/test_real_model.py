"""SmolLM2-135M-Instruct, against mlx-lm and independent validators."""

import json
import re
from typing import Literal

import jsonschema
import mlx.core as mx
import mlx_lm
import numpy as np
import pydantic
import pytest
from PIL import Image, ImageDraw
from support import needs
from support.hub_models import GRANITE, SMOL_VLM, model_folder
from support.tiny import assert_matches_cold, cold_logprobs

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.engine.runners.building.lazy_network import load_lazily
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.engine.runners.mlx_lm import weights


@pytest.fixture(scope="module")
def theirs():
    """mlx-lm's network and tokenizer. Both sides compute in float32, since a GPU's bfloat16 would flip near ties."""

    def load_in_float32(files):
        network = load_lazily(files)
        network.set_dtype(mx.float32)
        return network

    network, tokenizer = mlx_lm.load(needs.SMOL)
    network.set_dtype(mx.float32)
    tuning().patch_mlx_for(network)  # On MLX's own CPU products, these tests would take minutes.
    runtime.shut_down()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "load_lazily", load_in_float32)
        yield network, tokenizer
    runtime.shut_down()


def user(text):
    return [{"role": "user", "content": text}]


def forget_caches():
    mn.configure(cache_bytes=0)
    mn.configure(cache_bytes=None)


@pytest.mark.parametrize("prompt", ["What is the capital of France?", "Say hello in Japanese, with an emoji."])
def test_greedy_replies_equal_mlx_lms(smol, theirs, prompt):
    reply = mn.complete(user(prompt), model=smol, max_tokens=20)
    steps = list(mlx_lm.stream_generate(*theirs, reply.prompt_ids, max_tokens=20))
    assert [token.id for token in reply.tokens] == [step.token for step in steps]
    assert reply.text == "".join(step.text for step in steps).rstrip("\ufffd")
    assert reply.finish_reason == steps[-1].finish_reason


def test_among_agrees_with_teacher_forcing(smol, theirs):
    network, tokenizer = theirs
    texts = ["Paris", "Paris, of course", "The capital of France is Paris.", "東京"]
    reply = mn.complete(user("What is the capital of France?"), model=smol, among=texts)
    spelt = [tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False) for text in texts]
    expected = np.array([cold_logprobs(network, reply.prompt_ids, ids).sum() for ids in spelt])
    shares = expected - np.logaddexp.reduce(expected)
    np.testing.assert_allclose(np.log(list(reply.probs.values())), shares, atol=1e-3, rtol=0)
    assert reply.value == texts[2] and [token.id for token in reply.tokens] == spelt[2]
    assert_matches_cold(network, reply.prompt_ids, reply.tokens)


def test_every_turn_sees_the_tokenizers_own_prompt_and_computes_only_what_is_new(smol, theirs):
    network, tokenizer = theirs
    session, known = mn.Session(smol, system="You answer in a word."), 0
    for prompt, limit in (("Name a long river.", 4), ("Which continent is it in?", 30), ("Thanks.", 4)):
        reply = session.send(prompt, max_tokens=limit)
        history = session.messages[:-1]
        assert reply.prompt_ids == tokenizer._tokenizer.apply_chat_template(
            history, add_generation_prompt=True, return_dict=False
        )
        assert reply.prompt_ids.count(tokenizer.eos_token_id) == len(history)
        assert reply.prompt_ids.count(tokenizer.bos_token_id) == len(history) + 1
        assert reply.usage.cached_tokens >= known
        known = reply.usage.prompt_tokens + reply.usage.completion_tokens - 1
    assert_matches_cold(network, reply.prompt_ids, reply.tokens)


def test_batched_cached_and_repeated_replies_match_cold_ones_alone(smol, theirs):
    def ask(index):
        return mn.complete(
            user("Tell me about " + "big " * index + "rivers."), model=smol, temp=0.7, seed=index, max_tokens=5
        )

    alone = []
    for index in range(8):
        forget_caches()
        alone.append(ask(index))
        assert alone[-1].usage.cached_tokens == 0
    for size in (1, 4, 8):
        for reply, cold in zip([ask(index) for index in range(size)], alone, strict=False):
            assert reply.usage.cached_tokens > 0 and reply.text == cold.text
            np.testing.assert_allclose([t.logprob for t in reply.tokens], [t.logprob for t in cold.tokens], atol=1e-3)
    assert ask(7).usage.cached_tokens == alone[7].usage.prompt_tokens - 1


def test_a_stop_string_that_starts_inside_a_token_is_caught(smol, theirs):
    reply = mn.complete(user("What is the capital of France?"), model=smol, stop="tal of Fr")
    assert "".join(reply.stream()) == reply.text == "The capi"
    assert [token.text for token in reply.tokens] == ["The", " capital", " of", " France"]


class Address(pydantic.BaseModel):
    city: Literal["Zürich", "東京", "São Paulo"]
    floor: int | None = pydantic.Field(None, ge=0, le=9)


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=8)
    address: Address

    model_config = {"extra": "forbid"}


def closed(**properties):
    required = [name for name in properties if not name.startswith("maybe")]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def test_constrained_replies_at_temp_one_satisfy_independent_validators(smol, theirs):
    schemas = [
        closed(größe={"enum": ["groß", "小", "🙂"]}, maybe_n={"type": "integer", "minimum": 3, "maximum": 40}),
        closed(inner=closed(ok={"type": "boolean"}, tag={"type": "string", "pattern": "^[a-z]{2,4}$"})),
        {"type": "array", "items": {"anyOf": [{"type": "null"}, {"enum": [1, "two"]}]}, "minItems": 2, "maxItems": 3},
        Person.model_json_schema(),
    ]
    session, options = mn.Session(smol), {"temp": 1, "max_tokens": 48, "once": True}
    replies = [(s, session.send("Reply in JSON.", schema=s, seed=n, **options)) for s in schemas for n in range(3)]
    typed = session.send("Describe a person in JSON.", schema=Person, **options)
    dated = session.send("Give a date.", regex=r"\d{4}-\d\d-\d\d", **options)
    finished = [(schema, reply) for schema, reply in replies if reply.finish_reason == "stop"]
    assert len(finished) >= 10
    for schema, reply in finished:
        jsonschema.validate(json.loads(reply.text), schema)
    assert isinstance(typed.value.address, Address)
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", dated.value)


def test_a_sweeps_rows_match_the_same_requests_sent_alone_and_a_judge_does_not_deadlock(smol, theirs):
    def judged(reply, row):
        return mn.complete(user(f"Is {reply.text!r} text?"), model=smol, choice=["yes", "no"]).value in ("yes", "no")

    mn.configure(max_batch=2)
    session, each = mn.Session(smol, system="Be brief."), {"thing": ["bird", "tree"], "t": [0, 0.8]}
    sweep = session.sweep("Name a {{ thing }}.", each, temp="{{ t }}", max_tokens=4, expect=judged)
    assert sweep.pass_rate == 1
    alone = [
        session.send(f"Name a {x}.", temp=t, max_tokens=4, once=True).text for x in each["thing"] for t in each["t"]
    ]
    assert [reply.text for reply in sweep] == alone


def test_a_required_call_is_valid_and_the_next_step_reuses_it(smol):
    def weather(city: str, unit: Literal["C", "F"]):
        """Get the weather in a city."""
        return {"sky": "rain"}

    reply = mn.Session(smol).send(
        "What is the weather in Oslo?", tools=[weather], require_tool=True, max_steps=1, max_tokens=60
    )
    (call,) = reply.tool_calls
    assert (call.name, call.arguments["city"], call.error) == ("weather", "Oslo", None)
    assert "rain" in reply.text and "tool_call" not in reply.text
    reused = mlx_lm.utils.load_tokenizer(model_folder()).decode(reply.prompt_ids[: reply.usage.cached_tokens])
    assert reused.count("</tool_call>") == 2
    labelled = mn.Session(smol).send(
        "What is the weather in Oslo?", tools=[weather], require_tool=True, choice=["sun", "rain"]
    )
    assert len(labelled.tool_calls) == 1 and labelled.value in ("sun", "rain")


@pytest.mark.slow
def test_granite_calls_tools_unprompted_in_its_own_format_and_uses_their_results():
    def temperature(city: str) -> int:
        """Get the temperature in a city, in degrees Celsius."""
        return {"Oslo": 3, "Cairo": 31}[city]

    reply = mn.Session(GRANITE).send(
        "What is the temperature in Oslo, and in Cairo?", tools=[temperature], max_tokens=60
    )
    calls = [(call.name, call.arguments, call.result) for call in reply.tool_calls]
    assert calls == [("temperature", {"city": "Oslo"}, "3"), ("temperature", {"city": "Cairo"}, "31")]
    assert "Oslo is 3 degrees" in reply.text and reply.finish_reason == "stop"


@pytest.mark.slow
def test_the_real_vision_model_tells_two_pictures_apart():
    def circle(colour):
        picture = Image.new("RGB", (300, 200), "white")
        ImageDraw.Draw(picture).ellipse((80, 30, 220, 170), fill=colour)
        return picture

    sessions = {colour: mn.Session(SMOL_VLM) for colour in ("red", "blue")}
    replies = [
        each.send("What colour is the circle?", images=[circle(colour)], max_tokens=8)
        for colour, each in sessions.items()
    ]
    assert [reply.text for reply in replies] == ["The circle is red.", "The circle is blue."]
    assert sessions["red"].send("Is it round?", max_tokens=1).usage.cached_tokens > replies[0].usage.prompt_tokens
