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

from mlx_notebook.protocol.errors import ChatError, MissingRevisionError, one_line
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.storage.model_folders import local_folder

MODEL_FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
NOT_FOUND = (401, 403, 404)  # The Hub does not tell strangers whether a model is private or absent.
OnBytes = Callable[[int, int], None]


def fetch(model: ModelSpec, with_code: bool, on_bytes: OnBytes) -> Path:
    """The model's folder, downloaded if need be. A model that is already in the cache needs no network.

    `with_code` also fetches its Python files. `on_bytes` hears the bytes done and the total, and may raise a
    ChatError to stop the download.
    """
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
    """A progress bar class for the Hub's client, which reports to `on_bytes` and draws nothing."""

    class Reporter(tqdm):
        monitor_interval = 0  # Any other value makes tqdm start a thread that never ends.

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # The client makes bars for files, bytes received and bytes written. Only the last adds up to the total.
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
    name = model.name
    if isinstance(error, hub_errors.GatedRepoError):
        return ChatError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.")
    # When a listing fails, the client looks in its cache, and then raises the cache's error from the Hub's.
    refusal = next((e for e in (error, error.__cause__) if isinstance(e, hub_errors.HfHubHTTPError)), None)
    status = refusal.response.status_code if refusal else None
    if isinstance(error, hub_errors.HFValidationError) or (status in NOT_FOUND and _is_unknown(name)):
        return ChatError(
            f"Model {name!r} is neither a folder nor on the Hugging Face Hub. "
            "Check the name, or run `hf auth login` if it is private."
        )
    if status in NOT_FOUND and model.revision and _is_unknown(name, model.revision):
        return MissingRevisionError(f"{name} has no revision {model.revision!r}. Check --revision.")
    if status:
        return ChatError(
            f"The files of {name} cannot be fetched: the Hugging Face Hub answered {status}. "
            "Retry later, or name another commit with --revision."
        )
    if isinstance(error, hub_errors.LocalEntryNotFoundError | hub_errors.OfflineModeIsEnabled):
        return ChatError(
            f"{name} is not downloaded and the Hugging Face Hub cannot be reached. "
            "Connect to the network (and unset HF_HUB_OFFLINE), or give a local folder."
        )
    return ChatError(f"Downloading {name} failed: {one_line(error)}. Check the network and disk, then retry.")


def _is_unknown(name: str, revision: str | None = None) -> bool:
    """Whether the Hub denies knowing the model or revision. A failed download's status does not say what is missing."""
    try:
        huggingface_hub.HfApi().model_info(name, revision=revision)
    except Exception as error:
        return isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code in NOT_FOUND
    return False
