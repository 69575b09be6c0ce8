"""Finding the folder of a model or an adapter, and telling when its files have changed."""

from pathlib import Path

from mlx_notebook.protocol.request import ModelSpec

MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".tiktoken")
Signature = tuple[tuple[str, int, int], ...]


class AnchoredName(str):
    """A folder's relative path, which goes on meaning that folder after the working directory has changed.

    As text it stays what the user typed, since outputs, session files and recordings must hold no absolute path.
    """

    working_directory: Path


def pin_to_working_directory(name: str) -> str:
    """Tie a name to the working directory if it is the relative path of a folder there."""
    if isinstance(name, AnchoredName) or not local_folder(name) or Path(name).expanduser().is_absolute():
        return name
    result = AnchoredName(name)
    result.working_directory = Path.cwd()
    return result


def local_folder(name: str | None) -> Path | None:
    """The folder that a name means, or None for a Hub name."""
    if not name:
        return None
    try:
        path = name.working_directory / name if isinstance(name, AnchoredName) else Path(name).expanduser()
        return path.resolve() if path.is_dir() else None
    except (OSError, RuntimeError, ValueError):
        return None


def local_files(model: ModelSpec) -> list[Path]:
    """The files on this machine that decide the model's replies, with the model's own before its adapter's."""
    folders = () if model.base_url else filter(None, map(local_folder, (model.name, model.adapter_path)))
    return [
        path
        for folder in folders
        for path in sorted(folder.glob("*"))
        if path.suffix in MODEL_SUFFIXES and path.is_file()
    ]


def signature(model: ModelSpec) -> Signature:
    """The path, size and time of each local file: a cheap way to notice a change, on this machine only."""
    stats = ((path, path.stat()) for path in local_files(model))
    return tuple((str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats)


def is_named(spec: ModelSpec, name: str | None) -> bool:
    """Whether `name` means this model, at any revision and however its folder is spelled. None means every model.

    A server's model is never meant, since this process neither loads nor unloads it.
    """
    if spec.base_url:
        return False
    if name is None:
        return True
    folder = local_folder(name)
    return local_folder(spec.name) == folder if folder else spec.name == name
