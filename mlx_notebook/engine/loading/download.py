"""Finding a model's files: a folder, the Hugging Face cache, or a download."""

import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.storage.model_folders import local_folder

MODEL_FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
OnBytes = Callable[[int, int], None]


def fetch(model: ModelSpec, with_code: bool, on_bytes: OnBytes) -> Path:
    """The model's folder. A model that is already in the cache needs no network."""
    if folder := local_folder(model.name):
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model.name):
        raise ChatError(f"There is no folder {model.name!r}. Give a model's folder or its Hub name (owner/name).")
    patterns = [*MODEL_FILES, "*.py"] if with_code else MODEL_FILES
    wanted: dict[str, Any] = {"revision": model.revision, "allow_patterns": patterns}
    with suppress(OSError, ValueError):
        folder = Path(huggingface_hub.snapshot_download(model.name, local_files_only=True, **wanted))
        if _has_weights(folder):
            return folder
    try:
        return Path(huggingface_hub.snapshot_download(model.name, tqdm_class=_reporter(on_bytes), **wanted))
    except ChatError:
        raise
    except Exception as error:
        raise _explain(model, error) from None


def _has_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return all((folder / name).exists() for name in json.loads(index.read_text())["weight_map"].values())
    return any(folder.glob("model*.safetensors"))


def _reporter(on_bytes: OnBytes) -> Any:
    class Reporter(tqdm):
        monitor_interval = 0  # or tqdm leaves a thread behind

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.counts_bytes = kwargs.get("unit") == "B" and "Downloading" not in kwargs.get("desc", "")
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **kwargs: Any) -> None:
            """Show nothing: a progress bar would end up in the notebook."""

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if self.counts_bytes:
                on_bytes(int(self.n), int(self.total or 0))

    return Reporter


def _explain(model: ModelSpec, error: Exception) -> ChatError:
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return ChatError(f"{model.name} has no revision {model.revision!r}. Check --revision.")
    if isinstance(error, hub_errors.GatedRepoError):
        return ChatError(f"{model.name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.")
    statuses = {getattr(getattr(e, "response", None), "status_code", None) for e in (error, error.__cause__)}
    if statuses & {401, 403, 404} or isinstance(error, hub_errors.HFValidationError):
        return ChatError(
            f"Model {model.name!r} is neither a folder nor on the Hugging Face Hub. "
            "Check the name, or run `hf auth login` if it is private."
        )
    if isinstance(error, hub_errors.LocalEntryNotFoundError | hub_errors.OfflineModeIsEnabled):
        return ChatError(
            f"{model.name} is not downloaded and the Hugging Face Hub cannot be reached. "
            "Connect to the network (and unset HF_HUB_OFFLINE), or give a local folder."
        )
    return ChatError(f"Downloading {model.name} failed: {one_line(error)}. Check the network and disk, then retry.")
