"""Naming model folders in a recording, so that it holds no path of this machine."""

import hashlib
from dataclasses import replace
from pathlib import Path

from mlx_notebook.protocol.errors import RecordingError
from mlx_notebook.protocol.request import ModelSpec


def _name_on_a_server(name: str) -> str:
    """A path becomes its last name and a hash of the whole, since a server's folders have no fingerprints."""
    if not Path(name).is_absolute():
        return name
    return f".../{Path(name).name} {hashlib.sha256(name.encode()).hexdigest()[:8]}"


class PortableNames:
    def __init__(self, recording: Path) -> None:
        self._home = recording.parent
        self._folders: dict[str, Path] = {}

    def of(self, model: ModelSpec) -> ModelSpec:
        name = _name_on_a_server(model.name) if model.base_url else self._portable(model.name)
        return replace(model, name=name, adapter_path=model.adapter_path and self._portable(model.adapter_path))

    def _portable(self, name: str) -> str:
        """An absolute path becomes relative to the recording, or else its last name. Other names are unchanged.

        Raises RecordingError if another folder has already been given the same name.
        """
        path = Path(name).expanduser()
        if not path.is_absolute():
            return name
        path = path.resolve()
        portable = path.relative_to(self._home).as_posix() if path.is_relative_to(self._home) else f".../{path.name}"
        if self._folders.setdefault(portable, path) != path:
            raise RecordingError(
                f"A recording cannot tell {path} from {self._folders[portable]}. Use relative paths, or rename one."
            )
        return portable
