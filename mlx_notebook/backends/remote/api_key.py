"""Which key a server gets. It is read from the environment for each request, and kept nowhere."""

import ipaddress
import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from mlx_notebook.protocol.errors import FaultError
from mlx_notebook.protocol.request import ModelSpec

KEY_VARIABLE = "MLX_NOTEBOOK_API_KEY"  # It holds the key of this machine's own servers.


@dataclass(frozen=True)
class ApiKey:
    variable: str | None  # None sends no key

    @staticmethod
    def for_model(model: ModelSpec) -> "ApiKey":
        return ApiKey(model.api_key_env or (KEY_VARIABLE if is_loopback(str(model.base_url)) else None))

    def read(self) -> str:
        """The key, or nothing if there is none."""
        return os.environ.get(self.variable, "").strip() if self.variable else ""

    def check(self) -> None:
        """Raise ChatError for a key that was named but is not set, or that no header can hold."""
        key = self.read()
        if not key and self.variable not in (None, KEY_VARIABLE):
            # The name is not quoted, since it may be the key itself.
            raise FaultError("--api-key-env names a variable that is not set. Give the variable's name, not the key.")
        # An HTTP library would quote such a key in its own error.
        if not (key.isascii() and key.isprintable()):
            raise FaultError(f"{self.variable} has a line break or a character beyond ASCII. Set it again.")

    def hidden_in(self, text: str) -> str:
        """Words from a server, which may have quoted the request's headers."""
        # A shorter key is only a placeholder, such as "1", and replacing it would garble the rest.
        return text.replace(key, f"[{self.variable}]") if len(key := self.read()) >= 6 else text

    @property
    def remedy(self) -> str:
        """What to do about a server that turns the key down."""
        if self.variable:
            return f"Put the right one in {self.variable}"
        return (
            f"None was sent: {KEY_VARIABLE} goes only to this machine, and --api-key-env only to the address that it "
            "was given with. Put the key in an environment variable and give --api-key-env NAME beside --base-url"
        )


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
