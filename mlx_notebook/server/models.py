"""The models that a request may name: those that the user has chosen or downloaded, and no other."""

from pathlib import Path
from typing import Any

from mlx_notebook.api.session import history_of, sessions
from mlx_notebook.chat.options.resolution import is_remote
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.filesystem.model_folders import local_folder
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.server.errors import HttpError, bad_parameter


def find_model(runtime: Runtime, name: Any) -> ModelSpec:
    """Raises HttpError for any other name, without opening or fetching anything by it."""
    if not isinstance(name, str):
        raise bad_parameter("model", "must be the name of a model. /v1/models lists them")
    if chosen := _chosen(runtime).get(name):
        return chosen
    recorder = runtime.router.recorder
    # A replay opens no model, and CI may have none.
    is_replayed = recorder is not None and recorder.mode == "replay"
    if is_replayed or _is_downloaded(name):
        return ModelSpec(name, may_download=False)
    advice = "Set it as the default model, or name one that /v1/models lists."
    raise HttpError(
        404, f"The model {name!r:.100} is neither chosen nor downloaded. {advice}", "model", "model_not_found"
    )


def model_names(runtime: Runtime) -> list[str]:
    from huggingface_hub import constants

    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    cached = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    return list(dict.fromkeys([*_chosen(runtime), *filter(_is_downloaded, cached)]))


def _chosen(runtime: Runtime) -> dict[str, ModelSpec]:
    """The default model, and each session's. A session's adapter is left out, since a request could not ask for it.

    So is a model on another server: the engine would try to download it.
    """
    found = {}
    for settings in (
        runtime.defaults,
        *(history_of(each).conversation().settings({}) for each in list(sessions.values())),
    ):
        if (name := settings.get("model")) and name not in found and not is_remote({**runtime.defaults, **settings}):
            adapter = settings.get("adapter_path") if settings is runtime.defaults else None
            found[name] = ModelSpec(name, settings.get("revision"), adapter)
    return found


def _is_downloaded(name: str) -> bool:
    """Whether the name means a model with weights in the Hugging Face cache, and no folder of the same name."""
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except (ValueError, OSError):
        return False
    return isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")) and not local_folder(name)
