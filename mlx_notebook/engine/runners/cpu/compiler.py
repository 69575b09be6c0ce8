"""Compiling native/. The wheel's build runs this file, so it imports only the standard library."""

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("native")


def library_name() -> str:
    """The name holds a hash of the sources, so that a library built from older ones is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    return f"kernels-{platform.machine()}-{digest.hexdigest()[:12]}.so"


def find_compiler() -> list[str] | None:
    if found := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        return [found]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc", "-target", f"{platform.machine()}-linux-gnu.2.28"]
    return None


def build(folder: Path) -> Path:
    """Compile the library into `folder`. Raises OSError when that cannot be done."""
    compiler = find_compiler()
    if compiler is None:
        raise OSError("there is no C compiler")
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / library_name()
    partial = folder / f"partial-{os.getpid()}.so"
    flags = ["-O3", "-shared", "-fPIC", "-pthread", "-s", "-fvisibility=hidden", "-ffp-contract=fast"]
    if platform.machine() == "x86_64":
        flags += ["-mavx2", "-mfma"]
    sources = [str(path) for path in sorted(SOURCES.glob("*.c"))]
    result = subprocess.run([*compiler, *flags, *sources, "-o", str(partial)], capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"the C compiler failed: {result.stderr.strip()[:300]}")
    return partial.replace(target)
