"""Copies of a repository, at a revision and as it is now, so that running a notebook changes no file of the user's."""

import os
import shutil
import subprocess
from pathlib import Path

from mlx_notebook.protocol.errors import ChatError

LARGEST_COPIED_BYTES = 20_000_000  # A larger file that git does not track, such as a model's weights, is linked.
_NEVER_DATA = ("node_modules", "__pycache__")


class Repository:
    def __init__(self, notebook: Path) -> None:
        self.root = notebook.parent
        self.root = Path(self._git("rev-parse", "--show-toplevel").strip())

    def commit(self, revision: str) -> str:
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
        except ChatError:
            raise ChatError(f"git has no revision {revision!r} here. In a shallow clone, fetch it first.") from None

    def copy_at(self, commit: str, target: Path) -> None:
        index = {"GIT_INDEX_FILE": f"{target}.index"}
        self._git("read-tree", commit, **index)
        self._git("checkout-index", "--all", f"--prefix={target}/", **index)
        self._add_ignored(target)

    def copy_as_it_is(self, target: Path) -> None:
        for name in self._listed("--cached", "--others"):
            self._add(self.root / name, target / name)
        self._add_ignored(target)

    def _add_ignored(self, target: Path) -> None:
        """Data is often ignored, and git has no earlier version of it."""
        for name in self._listed("--others", "--ignored", "--directory"):
            self._add(self.root / name, target / name, may_link=True)

    def _add(self, source: Path, target: Path, may_link: bool = False) -> None:
        if source.is_dir() and not source.is_symlink():
            if not (source.name.startswith(".") or source.name in _NEVER_DATA or (source / "pyvenv.cfg").exists()):
                for each in source.iterdir():
                    self._add(each, target / each.name, may_link)
        elif not os.path.lexists(target) and (source.is_symlink() or source.is_file()):
            target.parent.mkdir(parents=True, exist_ok=True)
            if may_link and source.lstat().st_size > LARGEST_COPIED_BYTES:
                target.symlink_to(source)
            else:
                shutil.copy2(source, target, follow_symlinks=False)

    def _listed(self, *kinds: str) -> list[str]:
        return self._git("ls-files", "-z", "--exclude-standard", *kinds).split("\0")[:-1]

    def _git(self, *arguments: str, **variables: str) -> str:
        try:
            done = subprocess.run(["git", *arguments], cwd=self.root, env=os.environ | variables, capture_output=True)
        except FileNotFoundError:
            raise ChatError("diff needs git. Install it, or put it on PATH.") from None
        if done.returncode:
            said = os.fsdecode(done.stderr).strip()
            raise ChatError(f"git failed: {said}. diff needs a notebook in a git repository.")
        return os.fsdecode(done.stdout)
