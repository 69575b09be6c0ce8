"""One server, with what has been learned of its kind and its models."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.backends.remote.amendments import Amendment
from mlx_notebook.backends.remote.api_key import ApiKey
from mlx_notebook.backends.remote.connection import Answer, Connection, OnBusy, RefusedError
from mlx_notebook.backends.remote.dialects import MLX_LM, OLLAMA, UNKNOWN, Dialect, dialect_at, dialect_of
from mlx_notebook.protocol.errors import FaultError

FACTS_SECONDS = 3  # A server that has been left alone for longer may have been restarted with another model.


@dataclass
class ServerFacts:
    """What has been learned of one running server."""

    dialect: Dialect
    model_names: tuple[str, ...] = ()
    # What its refusals have called for, by a model's name, whether a request has tools, and its schema.
    amendments: dict[tuple[str, bool, str | None], list[Amendment]] = field(default_factory=lambda: defaultdict(list))
    showing_tools: set[str] = field(default_factory=set)  # the models whose prompts are known to hold their tools


class Peer:
    def __init__(self, url: str, key: ApiKey) -> None:
        self.connection = Connection(url, key)
        self._facts: asyncio.Task[ServerFacts] | None = None
        self._asked_at = 0.0
        self._hosted = ServerFacts(dialect) if (dialect := dialect_at(url)) else None  # Its kind cannot change.
        self.kind = dialect.name if dialect else ""

    async def facts(self, on_busy: OnBusy) -> ServerFacts:
        """Requests that arrive together share one enquiry. Raises ChatError if that fails."""
        if self._hosted:
            return self._hosted
        task, liveness = self._facts, self.connection.liveness
        may_have_changed = liveness.idle_seconds > FACTS_SECONDS or liveness.loss_since(self._asked_at)
        if task is None or (task.done() and (may_have_changed or task.exception())):
            task = self._facts = asyncio.create_task(self._identify(on_busy))
            self._asked_at = time.monotonic()
            # If every request that waits for it is stopped, asyncio would log its error as never read.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        facts = task.result() if task.done() else await asyncio.shield(task)
        self.kind = facts.dialect.name
        return facts

    async def get_json(self, url: str, on_busy: OnBusy) -> Any:
        """None if the server has no such route, or does not answer it with JSON."""
        answer = await self._get_if_there(url, on_busy)
        return answer and answer.json

    async def _identify(self, on_busy: OnBusy) -> ServerFacts:
        url = self.connection.url
        if (listing := await self._get_if_there(f"{url}/models", on_busy)) is None:
            if not url.endswith("/v1") and await self.get_json(f"{url}/v1/models", on_busy):
                raise FaultError(f"--base-url lacks its /v1. Give {url}/v1.")
            return ServerFacts(UNKNOWN)
        models = listing.json.get("data") if isinstance(listing.json, Mapping) else None
        models = [model for model in models if isinstance(model, Mapping)] if isinstance(models, list) else []
        names = tuple(str(name) for model in models for name in (model.get("id"), *(model.get("aliases") or ())))
        dialect, root = dialect_of(models), url.removesuffix("/v1")
        # mlx_lm.server does not name itself. It is the one on Python's own HTTP server that has this route.
        if dialect is UNKNOWN and listing.headers.get("server", "").startswith("BaseHTTP"):
            dialect = MLX_LM if await self.get_json(f"{root}/health", on_busy) == {"status": "ok"} else UNKNOWN
        # Nor does an Ollama that has only other people's models. Each of its names has a tag.
        if dialect is UNKNOWN and names and all(":" in name for name in names):
            dialect = OLLAMA if "version" in str(await self.get_json(f"{root}/api/version", on_busy)) else UNKNOWN
        return ServerFacts(dialect, names)

    async def _get_if_there(self, url: str, on_busy: OnBusy) -> Answer | None:
        """None if the server has no such route. A passing fault is raised, or it would be taken for another kind."""
        try:
            return await self.connection.get(url, on_busy)
        except RefusedError as error:
            if error.status < 500 or error.status == 501:
                return None
            raise
