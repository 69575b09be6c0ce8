"""Finding a model's files: a folder, the Hugging Face cache, or a download."""

import io
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from mlx_notebook.engine.loading.model_types import check_model_type
from mlx_notebook.engine.loading.other_formats import no_weights_error
from mlx_notebook.engine.loading.weight_files import WEIGHTS, DamagedFileError, check_weights, find_weights
from mlx_notebook.filesystem.model_folders import local_folder
from mlx_notebook.protocol.errors import ChatError, MissingRevisionError, one_line
from mlx_notebook.protocol.request import ModelSpec

MODEL_FILES = ["*.json", WEIGHTS, "*.model", "*.tiktoken", "*.txt", "*.jinja"]
NOT_FOUND = (401, 403, 404)  # The Hub does not tell strangers whether a model is private or absent.
TOO_MANY_REQUESTS = 429
OnBytes = Callable[[int, int], None]


def fetch(model: ModelSpec, with_code: bool, on_bytes: OnBytes) -> Path:
    """The model's folder, downloaded if need be. A model that is already in the cache needs no network.

    `with_code` also fetches its Python files. `on_bytes` hears the bytes done and the total, and may raise a
    ChatError to stop the download.
    """
    if folder := local_folder(model.name):
        return folder
    _check_hub_name(model.name)
    patterns = [*MODEL_FILES, "*.py"] if with_code else MODEL_FILES
    try:
        if not ((folder := _cached(model, patterns)) or model.may_download):
            raise ChatError(f"{model.name} is not wholly downloaded. Use it in a cell first, or make it the default.")
        return folder or _download(model, patterns, with_code, on_bytes)
    except ChatError:
        raise
    except Exception as error:
        raise _explain(model, error) from None


def _check_hub_name(name: str) -> None:
    """Raise unless this name, which is no folder's, could be that of a model on the Hub."""
    # llama.cpp and Ollama name one file of a repository as owner/name-GGUF:Q4_K_M.
    if re.search(r"\.gguf$|gguf:\w+$", name, re.IGNORECASE):
        raise no_weights_error(name, ["model.gguf"])
    if os.path.isfile(os.path.expanduser(name)):
        raise ChatError(f"{name} is a file. Give the model's folder.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        where = "" if name.startswith(("/", "~")) else f" in {Path.cwd()}"
        raise ChatError(f"There is no folder {name!r}{where}. Give a model's folder or its Hub name (owner/name).")


def _cached(model: ModelSpec, patterns: list[str]) -> Path | None:
    """The model's folder in the cache, unless it is absent or a download could complete it."""
    with suppress(OSError, ValueError, DamagedFileError):
        wanted: dict[str, Any] = {"revision": model.revision, "allow_patterns": patterns}
        folder = Path(huggingface_hub.snapshot_download(model.name, local_files_only=True, **wanted))
        if weights := find_weights(folder):
            check_weights(weights)
            return folder
    return None


def _download(model: ModelSpec, patterns: list[str], with_code: bool, on_bytes: OnBytes) -> Path:
    """Fetch the files one by one, on this thread.

    `snapshot_download` would use a pool of threads, for which Python waits at exit. It also answers with whatever
    part of the model is cached when the Hub refuses, which hides the refusal.
    """
    # This fetches no file. It resolves the revision and caches the list of files, which later shows what is missing.
    quiet = _reporter(lambda _: None)
    folder = Path(
        huggingface_hub.snapshot_download(model.name, revision=model.revision, ignore_patterns="*", tqdm_class=quiet)
    )
    listing = huggingface_hub.HfApi().list_repo_tree(model.name, revision=folder.name, recursive=True)
    sizes = {entry.path: entry.size for entry in listing if isinstance(entry, huggingface_hub.RepoFile)}
    if not any(fnmatch(path, WEIGHTS) for path in sizes):
        raise no_weights_error(model.name, sizes)
    if "config.json" in sizes:
        config = huggingface_hub.hf_hub_download(model.name, "config.json", revision=folder.name, tqdm_class=quiet)
        check_model_type(model.name, json.loads(Path(config).read_bytes()), with_code)
    wanted = {path: size for path, size in sizes.items() if any(fnmatch(path, pattern) for pattern in patterns)}
    done, total = 0, sum(wanted.values())
    reporter = _reporter(lambda file_bytes: on_bytes(done + file_bytes, total))
    on_bytes(done, total)
    for path, size in wanted.items():
        huggingface_hub.hf_hub_download(model.name, path, revision=folder.name, tqdm_class=reporter)
        done += size
        on_bytes(done, total)
    return folder


def _reporter(on_update: Callable[[int], None]) -> Any:
    """A progress bar class for the Hub's client, which reports its count and draws nothing."""

    class Reporter(tqdm):
        monitor_interval = 0  # Any other value makes tqdm start a thread that never ends.

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **kwargs: Any) -> None:
            """Show nothing: a progress bar would end up in the notebook."""

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            on_update(int(self.n))

        def update_transfer(self, n: float | None = 1) -> None:
            """Ignore the bytes on the wire, which may be compressed. Without this method they get a second bar."""

        def set_transfer_postfix_str(self, *args: Any, **kwargs: Any) -> None:
            """Ignore their rate too."""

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
        return ChatError(f"The files of {name} cannot be fetched: the Hugging Face Hub answered {_advice(status)}")
    if isinstance(error, hub_errors.LocalEntryNotFoundError | hub_errors.OfflineModeIsEnabled):
        return ChatError(
            f"{name} is not downloaded and the Hugging Face Hub cannot be reached. "
            "Connect to the network (and unset HF_HUB_OFFLINE), or give a local folder."
        )
    return ChatError(f"Downloading {name} failed: {one_line(error)}. Check the network and disk, then retry.")


def _advice(status: int) -> str:
    if status == TOO_MANY_REQUESTS:
        return f"{status}, too many requests. Wait a few minutes, or run `hf auth login` for a higher limit."
    if status >= 500:
        return f"{status}, so it is down or overloaded. Retry later."
    return f"{status}. Retry later, or name another commit with --revision."


def _is_unknown(name: str, revision: str | None = None) -> bool:
    """Whether the Hub denies knowing the model or revision. A failed download's status does not say what is missing."""
    try:
        huggingface_hub.HfApi().model_info(name, revision=revision)
    except Exception as error:
        return isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code in NOT_FOUND
    return False
