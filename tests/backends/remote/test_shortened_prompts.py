"""A prompt that a server shortens is an error. The reciting model has one token for each character."""

import re

import pytest
from support.mock_server import says, usage
from support.real_servers import OLLAMA_CONTEXT

import mlx_notebook as mn

ALPHABET = "abcdefghijklmnopqrstuvwxyz"
TOO_LONG = "x" * (2 * OLLAMA_CONTEXT)


@pytest.fixture
def session(real_server):
    model = real_server("Ollama")
    return mn.Session(model.name, "Be brief.", base_url=model.base_url)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "fitting"), [({}, 3), ({"stop": "d"}, 4)], ids=str)
def test_ollama_is_believed_until_it_drops_a_message(session, options, fitting):
    replies = [session.send("The same question. " * 5, **options) for _ in range(5)]
    whole = [reply for reply in replies if reply.finish_reason == "stop"]
    assert len(whole) == fitting and {reply.text for reply in whole} == {"abc" if options else ALPHABET}
    assert re.match("Ollama shortened the prompt.*OLLAMA_CONTEXT_LENGTH", str(replies[fitting].error))
    assert len(session.messages) == 1 + 2 * fitting


@pytest.mark.slow
def test_a_long_first_message_is_missed_although_the_rest_fits_with_room_to_spare(session):
    session.add("user", TOO_LONG)
    session.add("assistant", "I have read it.")
    assert "leaving out its oldest messages" in str(session.send("Sum it up.").error)
    with pytest.raises(mn.ChatError, match="shortened the prompt"):
        session.count_tokens()


@pytest.mark.slow
def test_a_lone_message_that_is_cut_or_that_its_reply_pushes_out(session, real_server):
    model = real_server("Ollama")
    replies = [session.send(TOO_LONG, once=True, **options) for options in ({}, {"stop": "d"})]
    replies += [session.send("x" * (OLLAMA_CONTEXT - 50), once=True)]
    replies += [mn.complete(TOO_LONG, model=model.name, base_url=model.base_url, stop="d")]
    for reply in replies:
        assert f"does not fit a context of {OLLAMA_CONTEXT} tokens" in str(reply.error)
    assert session.send("x" * (OLLAMA_CONTEXT - 50), max_tokens=3).text == "abc"


@pytest.mark.parametrize(("read", "cached", "is_whole"), [(512, None, False), (1010, None, True), (10, 1000, True)])
def test_any_server_that_counts_far_fewer_tokens_than_words_has_cut_them(server, read, cached, is_whole):
    server.answer = lambda body: [*says("Fine.")[:-1], usage(read, cached=cached), "[DONE]"]
    error = mn.Session().send("word " * 1000).error
    assert error is None if is_whole else "it read 512 tokens, of over 1,000 words" in str(error)
