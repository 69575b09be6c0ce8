"""Telling, without loading a model, whether it would answer as it did in another process."""

import functools
import importlib.metadata
from dataclasses import replace
from pathlib import Path

from mlx_notebook.filesystem.model_folders import Signature, local_folder, signature
from mlx_notebook.protocol.backend import ModelIdentity
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.version import __version__

_HOLD_A_TEMPLATE = ("tokenizer_config.json", "chat_template.json", ".jinja")


def identify(model: ModelSpec, device: str) -> ModelIdentity | None:
    """None if the model is not on this machine. The files, the device and the release together decide the runner."""
    revision = None
    if (folder := local_folder(model.name)) is None:
        if (folder := _in_hub_cache(model)) is None:
            return None
        revision = folder.name
    files = signature(replace(model, name=str(folder)))
    code = [(path.name, path.stat().st_mtime_ns) for path in sorted(folder.glob("*.py"))]
    return ModelIdentity(repr((files, code, device, _releases())), _prints_date(files), revision=revision)


def _in_hub_cache(model: ModelSpec) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    except ValueError:  # That is no name for a model, as loading it will say.
        return None
    return Path(config).parent if isinstance(config, str) else None


@functools.cache
def _releases() -> list[str]:
    return [__version__, *map(importlib.metadata.version, ("mlx", "mlx-lm", "transformers", "llguidance"))]


@functools.lru_cache(maxsize=16)
def _prints_date(files: Signature) -> bool:
    return any(b"strftime_now" in Path(path).read_bytes() for path, _, _ in files if path.endswith(_HOLD_A_TEMPLATE))
