"""Finding a model's safetensors files, and checking that they are whole before any runner reads them."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError

WEIGHTS = "model*.safetensors"  # These are the files that mlx-lm reads, whatever the index says.
INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # The safetensors format sets this limit.
LFS_POINTER = b"version https://git-lfs."


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are."""

    path: Path
    start: int
    end: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.end - self.start)


class DamagedFileError(Exception):
    """A file is missing or incomplete. The message has no remedy, which depends on where the file came from."""


def find_weights(folder: Path) -> list[Path]:
    return sorted(folder.glob(WEIGHTS))


def check_weights(paths: Sequence[Path]) -> None:
    """Raise unless one folder's weights files are whole, lack no shard, and agree on any tensor that they share."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        for name, tensor in read_header(path).items():
            first = tensors.setdefault(name, tensor)
            # Which copy a loader kept would depend on the order in which the file system lists them.
            if first is not tensor and first.read() != tensor.read():
                raise ChatError(
                    f"{first.path.name} and {path.name} in {path.parent} hold different values for {name}, so they "
                    "are from different saves. Remove the older save's files."
                )
    if missing := _missing_shards(paths, tensors):
        raise DamagedFileError(f"it lacks {plural(len(missing), 'file')} that {INDEX} lists, such as {missing[0]}")


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors in a safetensors file. Raises DamagedFileError unless the file holds all their bytes."""
    refuse_placeholder(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        data_start = 8 + header_bytes
        if header_bytes > MAX_HEADER_BYTES:
            raise DamagedFileError(f"{path.name} is not a safetensors file")
        if size < data_start:
            raise DamagedFileError(f"{path.name} is cut off after {size:,} bytes")
        try:
            tensors = {
                name: StoredTensor(path, *(data_start + offset for offset in entry["data_offsets"]))
                for name, entry in json.loads(file.read(header_bytes)).items()
                if name != "__metadata__"
            }
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedFileError(f"{path.name} is not a safetensors file") from None
    if size < (whole := max((tensor.end for tensor in tensors.values()), default=0)):
        raise DamagedFileError(f"{path.name} is cut off after {size:,} of its {whole:,} bytes")
    return tensors


def refuse_placeholder(path: Path) -> None:
    """Raise if a clone or a copy left only a reference to this file's content."""
    if not path.exists():
        raise DamagedFileError(f"{path.name} is {'a link to a file that is gone' if path.is_symlink() else 'missing'}")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ChatError(
                f"{path} is a Git LFS pointer, and not the file itself. Install Git LFS and run `git lfs pull` "
                "in that folder, or give the model's Hub name."
            )


def _missing_shards(paths: Sequence[Path], tensors: Collection[str]) -> list[str]:
    """The absent files that the index lists, unless the index is stale.

    Converters often copy the original's index beside weights that they have split or named differently. Such an
    index lists none of the files that are there, or only tensors that the other files already hold.
    """
    shards: dict[str, str] = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        shards = dict(json.loads(paths[0].with_name(INDEX).read_bytes())["weight_map"])
    if {path.name for path in paths}.isdisjoint(shards.values()):
        return []
    lacking = {shard for name, shard in shards.items() if name not in tensors}
    return sorted(shard for shard in lacking if not (paths[0].parent / shard).exists())
