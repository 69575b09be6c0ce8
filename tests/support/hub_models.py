"""The Hub models that tests and benchmarks use, each at a fixed commit, because a model's `main` can move."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from huggingface_hub import constants, snapshot_download
from huggingface_hub.file_download import repo_folder_name

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
COMMITS = {
    GRANITE: "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2",
    SMOL_VLM: "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    SMOL: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    SMOL_360M: "a10cc1512eabd3dde888204e902eca88bddb4951",
    SMOL_1_7B: "31b70e2e869a7173562077fd711b654946d38674",
}
FILES = ["*.json", "model*.safetensors", "*.txt", "*.jinja"]


def model_folder(name=SMOL):
    """The model's files at its commit, downloaded if need be. Fetching by commit writes no ref to the cache."""
    return Path(snapshot_download(name, revision=COMMITS[name], allow_patterns=FILES))


@contextmanager
def pinned_hub(folders):
    """Take this process and its children offline, with a temporary model cache in place of the developer's.

    `folders` maps a model's name to its `model_folder`. In the temporary cache that commit is the
    model's `main`, so notebooks and examples that name no revision get it too.
    """
    with tempfile.TemporaryDirectory(prefix="pinned-hub-") as home:
        cache = Path(home, "hub")
        for name, folder in folders.items():
            repository = cache / repo_folder_name(repo_id=name, repo_type="model")
            (repository / "snapshots").mkdir(parents=True)
            (repository / "snapshots" / COMMITS[name]).symlink_to(folder)
            (repository / "refs").mkdir()
            (repository / "refs" / "main").write_text(COMMITS[name])
        # Children read the variables. This process read them on import, so its constants are replaced as well.
        with (
            mock.patch.dict(os.environ, HF_HOME=home, HF_HUB_OFFLINE="1"),
            mock.patch.multiple(constants, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True),
        ):
            for overrides_home in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
                os.environ.pop(overrides_home, None)
            yield
