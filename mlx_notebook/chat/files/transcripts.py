"""Conversations that other tools wrote: lists of messages, API requests and responses, and rows of training data."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from mlx_notebook.chat.files.foreign_messages import Notify, read_foreign, reasoning_text
from mlx_notebook.chat.files.located_json import Located
from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.formatting import clip, plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, Reasoning, Text

# A batch file holds each request under one of these keys.
_REQUEST_KEYS = ("body", "params")
# Any of these makes an object a whole conversation.
_CONVERSATION_KEYS = ("messages", "input", "prompt", *_REQUEST_KEYS)
_EXPORT_KEYS = ("mapping", "chat_messages")  # ChatGPT's and Claude's exports keep a conversation under these.
# Where there is no list of "messages", each of these is one message's text, or a list of messages.
_ROLE_OF_KEY = {"input": "user", "prompt": "user", "output": "assistant", "completion": "assistant"}
_WITHIN_A_TURN = {("user", "assistant"), ("assistant", "tool"), ("tool", "tool"), ("tool", "assistant")}
_SYSTEM_KEYS = ("system", "instructions")
# No model sees these: they are ids, times, counts and options.
_UNSEEN_KEY = re.compile(
    r"""(.*_)?id | .*_at | .*_tokens | .*_penalty | top_.* | stream.* | stop.* | prompt_cache_.* | model | object | type
    | created | status | usage | metadata | user | title | method | url | temperature | min_p | seed | n | logprobs
    | store | background | billing | service_tier | system_fingerprint | timings | truncation | text | reasoning
    | reasoning_effort | thinking | response_format | tool_choice | parallel_tool_calls | conversation""",
    re.VERBOSE,
)


def read_transcript(values: list[Located], notify: Notify) -> Conversation:
    """Read a file's top-level values as one conversation. Raises ChatError if they are several, or none."""
    items = values[0].items() if len(values) == 1 and isinstance(values[0].value, list) else values
    if count := sum(item.get("role") is None and item.get(key) is not None for item in items for key in _EXPORT_KEYS):
        raise ChatError(
            f"{values[0].path} is an export of ChatGPT or Claude, with {plural(count, 'conversation')}, and cannot be "
            "loaded yet. Write the conversation that you want as a list of role/content messages."
        )
    if (count := sum(map(_is_conversation, items))) > 1:
        raise ChatError(
            f"{values[0].path} holds {count:,} conversations, and a session is one. Put the one you want in a file of "
            "its own, or read them yourself and give each one's messages to mn.complete."
        )
    messages = [message for item in items for message in _messages_in(item, notify)]
    return _as_turns(_read_messages(messages, notify))


def _is_conversation(item: Located) -> bool:
    if isinstance(item.value, list):
        return any(isinstance(each, dict) and "role" in each for each in item.value)
    return item.get("role") is None and any(item.get(key) is not None for key in _CONVERSATION_KEYS)


def _messages_in(item: Located, notify: Notify) -> Iterator[Located]:
    """Each message of a request, a response or a row of training data. Anything else is taken for one message."""
    if isinstance(item.value, list) and _is_conversation(item):
        yield from item.items()
    elif item.get("role") is not None and item.get("messages") is None:
        yield item
    elif key := _wrapper_key(item):
        _report_other_keys(item, [key], notify)
        yield from _messages_in(item.child(key), notify)
    elif (found := _dialogue_messages(item)) or item.get("messages") == []:
        if item.get("tools") or item.get("functions"):
            notify("The definitions of tools were left out, since they hold no code. Give functions with --tool.")
        if item.get("previous_response_id") or item.get("conversation"):
            notify("The file continues a conversation that is kept on a server, whose earlier turns are not in it.")
        dialogue_keys = ["messages"] if isinstance(item.get("messages"), list) else _ROLE_OF_KEY
        _report_other_keys(item, [*dialogue_keys, *_SYSTEM_KEYS, "choices", "tools", "functions"], notify)
        for key in _SYSTEM_KEYS:
            if item.get(key) is not None:
                yield _as_message("system", item.child(key))
        yield from found
    else:
        yield item


def _wrapper_key(item: Located) -> str | None:
    """The key under which a row of a batch file holds its request, if the item is such a row."""
    key = next((key for key in _REQUEST_KEYS if isinstance(item.get(key), dict)), None)
    return key if key and not _dialogue_messages(item) else None


def _report_other_keys(item: Located, read: Collection[str], notify: Notify) -> None:
    others = [key for key, value in item.value.items() if value and key not in read and not _UNSEEN_KEY.fullmatch(key)]
    if others:
        named = clip(", ".join(map(repr, others)), 200)
        notify(f"These keys were left out: {named}. If the model should see what they hold, put it in a message.")


def _dialogue_messages(item: Located) -> list[Located]:
    """The messages that an object holds, apart from its system prompt."""
    found: list[Located] = []
    if isinstance(item.get("messages"), list):
        found += item.child("messages").items()
    else:
        for key, role in _ROLE_OF_KEY.items():
            if isinstance(item.get(key), list):
                found += item.child(key).items()
            elif isinstance(item.get(key), str):
                if not _is_exchange(item):
                    return []
                found.append(_as_message(role, item.child(key)))
    if isinstance(choices := item.get("choices"), list) and choices and isinstance(choices[0], dict):
        with item.errors_with_location():
            if len(choices) > 1:
                raise ChatError(f'It has {len(choices)} "choices", and a turn has one answer. Keep the one you want.')
        choice = item.child("choices").child(0)
        found.append(choice.child("message") if choice.get("message") else choice)
    return found


def _is_exchange(item: Located) -> bool:
    """Whether its texts are a request, or a prompt with its completion. Many other files have an "input" too."""
    if "prompt" in item.value:
        return "completion" in item.value and "input" not in item.value
    return "model" in item.value and "input" in item.value and not isinstance(item.get("output"), str)


def _as_message(role: str, content: Located) -> Located:
    return replace(content, value={"role": role, "content": content.value})


def _read_messages(items: list[Located], notify: Notify) -> Iterator[tuple[Located, Message]]:
    """OpenAI's Responses API lists reasoning as an item of its own, which joins the answer after it."""
    thoughts: list[str] = []
    for at, item in enumerate(items):
        with item.errors_with_location():
            if item.get("type") == "reasoning" and item.get("role") is None:
                thoughts += filter(None, [reasoning_text(item.value, notify)])
                if at + 1 < len(items) or not thoughts:
                    continue
                message = Message.of("assistant", "")
            else:
                message = read_foreign(item.value, notify)
            if thoughts:
                if message.role != "assistant":
                    raise ChatError("The reasoning before this message has no answer. Remove that reasoning.")
                own = [message.reasoning.text] if message.reasoning else []
                reasoning = Reasoning("\n\n".join(thoughts + own))
                message, thoughts = Message("assistant", (reasoning, Text(message.text), *message.calls)), []
        yield item, message


def _as_turns(messages: Iterator[tuple[Located, Message]]) -> Conversation:
    """Make a turn of each user's message and all that answers it, so that one undo drops them together."""
    system: list[str] = []
    entries: list[Entry] = []
    for item, message in messages:
        if message.role == "system":
            # A response of OpenAI's repeats the instructions of its request.
            if item.pointer.endswith("/instructions") and message.text in system:
                continue
            with item.errors_with_location():
                if entries:
                    raise ChatError("a session has one system message, at its start. Move or merge this one.")
            system.append(message.text)
        elif entries and (entries[-1].messages[-1].role, message.role) in _WITHIN_A_TURN:
            entries[-1] = Entry((*entries[-1].messages, message))
        elif message.result:
            with item.errors_with_location():
                raise ChatError("A tool's result follows no call. Put it straight after the message with its call.")
        else:
            entries.append(Entry((message,)))
    opening = [Entry(settings={"system": "\n\n".join(filter(None, system))})] if system else []
    return Conversation.of({}, (*opening, *entries))
