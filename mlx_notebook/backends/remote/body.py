"""A request as the JSON that a server takes."""

import json
from typing import NoReturn

from mlx_notebook.backends.remote.dialects import Dialect, Json
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, to_openai
from mlx_notebook.protocol.request import NO_REASONING, Options, Request

TOP_LOGPROBS = 5
_DEFAULTS = Options()


def path_of(request: Request) -> str:
    return "completions" if request.options.task == "continue" else "chat/completions"


def body_of(request: Request, dialect: Dialect) -> Json:
    """Raises ChatError, which names the option, if the server cannot honour one.

    Stop strings are left out. A server would apply them to reasoning too, and would not say that it had met one.
    """
    options = request.options
    body = {"model": request.model.name, "stream": True, "stream_options": {"include_usage": True}}
    if options.task == "count":
        return body | _conversation(request, dialect) | {"max_tokens": 1}
    body |= {"prompt": request.messages[0].text} if options.task == "continue" else _conversation(request, dialect)
    return body | _sampling(options, dialect) | _constraint(request, dialect)


def logprob_fields(request: Request) -> Json:
    if request.options.task == "continue":
        return {"logprobs": TOP_LOGPROBS}
    return {"logprobs": True, "top_logprobs": TOP_LOGPROBS}


def _conversation(request: Request, dialect: Dialect) -> Json:
    options, messages = request.options, [_message(message, dialect) for message in request.messages]
    fields: Json = {"messages": messages}
    if options.prefill:
        if dialect.prefill is None:
            _refuse("--prefill", dialect)
        messages.append({"role": "assistant", "content": options.prefill})
        fields |= dialect.prefill
    elif dialect.continues_unasked and request.messages[-1].role == "assistant":
        raise ChatError(f"{dialect.name} would continue the last message, as it is the assistant's. Add a question.")
    if options.template_args:
        if not dialect.takes_template_args:
            is_thinking = options.template_args.keys() == NO_REASONING.keys()
            _refuse("--think or --no-think" if is_thinking else "--template-arg", dialect)
        fields["chat_template_kwargs"] = options.template_args
    if request.tools:
        fields["tools"] = [tool.to_json() for tool in request.tools]
    return fields | ({"tool_choice": "required"} if request.requires_call else {})


def _message(message: Message, dialect: Dialect) -> Json:
    fields = to_openai(message)
    fields.pop("spacing", None)
    if (thinking := fields.pop("thinking", None)) and dialect.takes_past_reasoning:
        fields["reasoning_content"] = thinking
    return fields


def _sampling(options: Options, dialect: Dialect) -> Json:
    fields: Json = {"temperature": options.temp, "top_p": options.top_p}
    if options.max_tokens is not None:
        fields["max_tokens"] = options.max_tokens
    # A seed changes nothing at temperature 0, and mlx_lm.server does not batch a request that has one.
    if options.temp:
        if options.seed > dialect.max_seed:
            _refuse(f"a --seed above {dialect.max_seed}", dialect)
        fields["seed"] = options.seed
    if dialect.sampling:
        return fields | dialect.sampling(options)
    for name in ("top_k", "min_p", "repetition_penalty"):
        if getattr(options, name) != getattr(_DEFAULTS, name):
            _refuse(f"--{name.replace('_', '-')}", dialect)
    return fields


def _constraint(request: Request, dialect: Dialect) -> Json:
    options = request.options
    if not options.constrained:
        return {}
    # A server starts its grammar at the first new token, and holds the whole reply to it, so no call could begin.
    if options.prefill:
        _refuse("--prefill beside a constraint", dialect)
    if request.tools and not dialect.takes_constraint_with_tools:
        _refuse("--tool beside a constraint", dialect)
    if options.regex is not None:
        return dialect.regex(options.regex) if dialect.regex else _refuse("--regex", dialect)
    if options.choice:
        return dialect.choice(tuple(dict.fromkeys(options.choice))) if dialect.choice else _refuse("--choice", dialect)
    schema = json.loads(options.enforced_schema or options.schema or "")
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def _refuse(option: str, dialect: Dialect) -> NoReturn:
    raise ChatError(f"{option} cannot be used with {dialect.name}. Leave it out, or use --base-url local.")
