"""What makes two requests the same. Whatever reuses or compares replies goes by the keys that are made here."""

import hashlib
import json

from mlx_notebook.protocol.backend import ModelIdentity
from mlx_notebook.protocol.messages import to_json
from mlx_notebook.protocol.request import Options, Request
from mlx_notebook.protocol.result import Json

_DEFAULTS = vars(Options())
_sorted_json = json.JSONEncoder(sort_keys=True).encode


def request_key(request: Request, is_dated: bool = True) -> str:
    """Equal for requests that get the same reply from the same weights. Each message is hashed only once."""
    messages = "".join(message.digest for message in request.messages)
    enforced = [request.options.enforced_schema, *(tool.enforced for tool in request.tools)]
    day = request.today.isoformat() if is_dated else None
    return key_of(_setup(request) | {"date": day, "enforced": enforced, "messages": messages})


def stored_key(request: Request, model: ModelIdentity) -> bytes:
    """Equal for requests that get the same reply, in any process. Kept runs hold these."""
    text = f"{request_key(request, model.prints_date)} {model.digest}"
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:16]


def describe(request: Request) -> Json:
    """The request as a recording holds it, whose header has the date. Its `key_of` is the recording's key."""
    setup = _setup(request)
    options = setup.pop("options")
    return {**setup, "messages": list(map(to_json, request.messages)), "options": options}


def key_of(described: Json) -> str:
    """Committed recordings depend on this, so it must never change."""
    return hashlib.sha256(_sorted_json(described).encode()).hexdigest()


def _setup(request: Request) -> Json:
    """All but the messages and the date. Defaults are left out, so that a new option changes no old key."""
    options = {key: value for key, value in vars(request.options).items() if value != _DEFAULTS[key]}
    options.pop("enforced_schema", None)
    if request.tools:
        options["tools"] = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
    if request.requires_call:
        options["require_tool"] = True
    model = request.model
    # A hash tells two servers apart, and leaves a recording with no address that a prompt could be sent to.
    server = model.base_url and hashlib.sha256(model.base_url.encode()).hexdigest()[:12]
    named = {"model": model.name, "revision": model.revision, "adapter": model.adapter_path, "server": server}
    return {key: value for key, value in named.items() if value is not None} | {"options": options}
