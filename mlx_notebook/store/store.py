"""What every store of results promises."""

from collections.abc import Callable, Hashable
from typing import Protocol

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.request import ModelSpec, Request
from mlx_notebook.protocol.result import Result

OnStored = Callable[[ChatError | None], None]


class Store(Protocol):
    """Results, by their request's key and the weights that answered. Any thread may call it."""

    def prepare(self, request: Request) -> Request:
        """The request as it should be asked."""

    def weights_of(self, model: ModelSpec) -> Hashable:
        """Something that changes whenever the model's local files do."""

    def find(self, request: Request, weights: Hashable) -> Result | None:
        """The result's ending says where it came from."""

    def keep(self, request: Request, weights: Hashable, result: Result, on_stored: OnStored) -> None:
        """Store a finished reply, without waiting for a disk. `on_stored` is called afterwards, with any error."""
