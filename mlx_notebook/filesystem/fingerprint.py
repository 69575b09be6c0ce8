"""Naming local weights by their content, so that the name is the same on every machine."""

import hashlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from mlx_notebook.filesystem.files import write_atomically
from mlx_notebook.filesystem.model_folders import Signature, signature
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.request import ModelSpec

QUICK_BYTES = 64 * 2**20  # This much, which covers most adapters, is hashed in a fraction of a second.
_digests: dict[Signature, str] = {}


def fingerprint(model: ModelSpec) -> str | None:
    """A hash of the model's and the adapter's local files, or None if this machine has no folder for either.

    The first call for a large model reads all of it and writes a note to the user's cache. So unless
    `is_quick_to_fingerprint`, call it on a thread that nobody waits for.
    """
    if not (files := signature(model)):
        return None
    if known := _remembered(files):
        return known
    digest = _hash(files)
    if signature(model) != files:
        raise ChatError(f"The files of {model.name} changed while they were read. Run it again.")
    _digests[files] = digest
    if not _are_small(files):
        with suppress(OSError):  # Without the note, the next kernel only has to read the files again.
            write_atomically(_note(files), digest)
    return digest


def is_quick_to_fingerprint(model: ModelSpec) -> bool:
    """Whether `fingerprint` would return without reading large files or writing any."""
    files = signature(model)
    return _are_small(files) or bool(_remembered(files))


def _are_small(files: Signature) -> bool:
    return sum(size for _, size, _ in files) <= QUICK_BYTES


def _remembered(files: Signature) -> str | None:
    if files not in _digests:
        with suppress(OSError):
            _digests[files] = _note(files).read_text()
    return _digests.get(files)


def _note(files: Signature) -> Path:
    name = hashlib.sha256(repr(files).encode()).hexdigest()
    return platformdirs.user_cache_path("mlx_notebook") / "fingerprints" / name


def _hash(files: Signature) -> str:
    digest = hashlib.sha256()
    for path, _, _ in files:
        with open(path, "rb") as file:
            digest.update(Path(path).name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
