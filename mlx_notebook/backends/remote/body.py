"""A request as the JSON that a server takes."""

import json
from typing import NoReturn

from mlx_notebook.backends.remote.attachments import Attachment
from mlx_notebook.backends.remote.dialects import IN_CONTENT, Dialect, Json
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, to_openai
from mlx_notebook.protocol.request import NO_REASONING, PENALTIES, Options, Request
from mlx_notebook.protocol.schema_tree import Schema, walk

TOP_LOGPROBS = 5
_DEFAULTS = Options()


def path_of(request: Request) -> str:
    return "completions" if request.options.task == "continue" else "chat/completions"


def body_of(request: Request, dialect: Dialect) -> Json:
    """Raises ChatError, which names the option, if the server cannot honour one.

    Stop strings are left out. A server would apply them to reasoning too, and would not say that it had met one.
    """
    options, body = request.options, {"model": request.model.name, "stream": True} | dialect.extra
    if dialect.asks_for_usage:
        body["stream_options"] = {"include_usage": True}
    if options.task == "count":
        return body | _conversation(request, dialect) | {"max_tokens": 1}
    body |= {"prompt": request.messages[0].text} if options.task == "continue" else _conversation(request, dialect)
    return body | _sampling(options, dialect) | _constraint(request, dialect)


def logprob_fields(request: Request, dialect: Dialect) -> Json:
    if not dialect.streams_logprobs:
        return {}
    if request.options.task == "continue":
        return {"logprobs": TOP_LOGPROBS}
    return {"logprobs": True, "top_logprobs": TOP_LOGPROBS}


def _conversation(request: Request, dialect: Dialect) -> Json:
    options, servers_ids = request.options, dict[str, str]()
    messages = [_message(message, request.model.name, dialect, servers_ids) for message in request.messages]
    fields: Json = {"messages": messages}
    if options.prefill:
        if dialect.prefill is None:
            _refuse("--prefill", dialect)
        messages.append({"role": "assistant", "content": options.prefill})
        fields |= dialect.prefill
    elif dialect.continues_unasked and request.messages[-1].role == "assistant":
        raise ChatError(f"{dialect.name} would continue the last message, as it is the assistant's. Add a question.")
    if options.template_args:
        fields |= _template_arguments(options.template_args, dialect)
    if request.tools:
        fields["tools"] = [tool.to_json() for tool in request.tools]
    return fields | ({"tool_choice": "required"} if request.requires_call else {})


def _template_arguments(arguments: Json, dialect: Dialect) -> Json:
    if dialect.takes_template_args:
        return {"chat_template_kwargs": arguments}
    if arguments.keys() != NO_REASONING.keys():
        _refuse("--template-arg", dialect)
    return dialect.thinking[any(arguments.values())] if dialect.thinking else _refuse("--think or --no-think", dialect)


def _message(message: Message, model: str, dialect: Dialect, servers_ids: dict[str, str]) -> Json:
    """`servers_ids` gains the id that the server gave each call, where something that it attached may refer to it."""
    fields, reasoning_field = to_openai(message), dialect.past_reasoning
    fields.pop("spacing", None)
    thinking, needs_reasoning = fields.pop("thinking", ""), False
    for written, call in zip(fields.get("tool_calls", ()), message.calls, strict=True):
        written.pop("attached", None)
        attachment = Attachment.of(call, model)
        written |= attachment.call
        fields, servers_ids[call.id] = attachment.message | fields, written["id"]
        if attachment.reasoning_field:
            reasoning_field, needs_reasoning = attachment.reasoning_field, True
    if result := message.result:
        fields["tool_call_id"] = servers_ids.get(result.call_id, result.call_id)
    if reasoning_field == IN_CONTENT:
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
        fields["content"] = [thought, *([{"type": "text", "text": message.text}] if message.text else [])]
    elif reasoning_field and (thinking or needs_reasoning):
        fields[reasoning_field] = thinking
    return fields


def _sampling(options: Options, dialect: Dialect) -> Json:
    fields: Json = {"temperature": options.temp}
    if options.max_tokens is not None:
        fields["max_tokens"] = options.max_tokens
    # A seed changes nothing at temperature 0, and mlx_lm.server does not batch a request that has one. A server that
    # takes none draws afresh each time, which is all that the seeds of a sweep's samples are for.
    if options.temp and "seed" in dialect.fields:
        if options.seed > dialect.max_seed:
            _refuse(f"a --seed above {dialect.max_seed}", dialect)
        fields[dialect.fields["seed"]] = options.seed
    for name in ("top_p", "top_k", "min_p", *PENALTIES):
        if (value := getattr(options, name)) != getattr(_DEFAULTS, name) or name in dialect.always_sent:
            if name not in dialect.fields:
                _refuse(f"--{name.replace('_', '-')}", dialect)
            fields[dialect.fields[name]] = (value or dialect.no_top_k) if name == "top_k" else value
    return fields


def _constraint(request: Request, dialect: Dialect) -> Json:
    options = request.options
    if not options.constrained:
        return {}
    if options.among:
        if not dialect.among:
            raise ChatError(f"--among cannot be used with {dialect.name}. Use --choice, or --base-url local.")
        return dialect.among(options.among)
    # A server starts its grammar at the first new token, and holds the whole reply to it, so no call could begin.
    if options.prefill:
        _refuse("--prefill beside a constraint", dialect)
    if request.tools and not dialect.takes_constraint_with_tools:
        _refuse("--tool beside a constraint", dialect)
    if options.regex is not None:
        return dialect.regex(options.regex) if dialect.regex else _refuse("--regex", dialect)
    if options.choice:
        return dialect.choice(tuple(dict.fromkeys(options.choice))) if dialect.choice else _refuse("--choice", dialect)
    if not dialect.takes_schema:
        _refuse("--schema", dialect)
    schema = json.loads(options.enforced_schema or options.schema or "")
    if dialect.needs_strict_schema:
        _make_strict(schema)
    strict = {"strict": True} if all(map(_is_strict, _objects(schema))) else {}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **strict}}}


def _objects(root: Schema) -> list[Schema]:
    return [schema for _, schema in walk(root) if schema.get("type") == "object"]


def _is_strict(schema: Schema) -> bool:
    """Whether an object requires all its fields and allows no other."""
    is_closed = "properties" in schema and schema.get("additionalProperties") is False
    return is_closed and schema["properties"].keys() <= {*schema.get("required", ())}


def _make_strict(root: Schema) -> None:
    """Change the schema if every object can be made strict. Whatever fits it then also fits the original."""
    for schema in (objects := _objects(root)):
        if "properties" not in schema or schema.get("additionalProperties"):
            return
        optional = (field for name, field in schema["properties"].items() if name not in schema.get("required", ()))
        if any(isinstance(field, dict) and "$ref" in field for field in optional):
            return  # It may refer to this object, and then no reply could end.
    for schema in objects:
        schema |= {"required": list(schema["properties"]), "additionalProperties": False}


def _refuse(option: str, dialect: Dialect) -> NoReturn:
    raise ChatError(f"{option} cannot be used with {dialect.name}. Leave it out, or use --base-url local.")
