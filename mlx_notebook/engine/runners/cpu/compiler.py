"""Compiling native/. The wheel's build runs this file, so it imports only the standard library."""

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("native")
# Left to itself, a compiler fuses a multiplication and an addition only for some instruction sets, which changes bits.
FLAGS = ("-O3", "-pthread", "-ffp-contract=off", "-fno-math-errno")


class Form(NamedTuple):
    """The kernels as compiled for one instruction set."""

    name: str
    needs: tuple[str, ...]  # the processor's features, as /proc/cpuinfo spells them
    flags: tuple[str, ...]


AVX2 = Form("AVX2", ("avx2", "fma", "f16c"), ("-mavx2", "-mfma", "-mf16c"))
AVX512 = Form("AVX-512", ("avx512f", "avx512bw"), (*AVX2.flags, "-mavx512f", "-mavx512bw"))
AVX512_VNNI = Form("AVX-512-VNNI", (*AVX512.needs, "avx512_vnni"), (*AVX512.flags, "-mavx512vnni"))
NEON = Form("NEON", (), ())
# Each architecture's forms, the fastest first.
FORMS = {"x86_64": (AVX512_VNNI, AVX512, AVX2), "aarch64": (NEON,)}


def library_name(form: Form) -> str:
    """The name holds a hash of the sources, so that a library built from older ones is never loaded."""
    digest = hashlib.sha256(repr((FLAGS, form.flags)).encode())
    for path in sorted(SOURCES.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    return f"kernels-{form.name.lower()}-{digest.hexdigest()[:12]}.so"


def find_compiler() -> list[str] | None:
    if found := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        return [found]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc", "-target", f"{platform.machine()}-linux-gnu.2.28"]
    return None


def build(folder: Path, form: Form) -> Path:
    """Compile the library into `folder`, unless it is there. Raises OSError when that cannot be done."""
    target = folder / library_name(form)
    if target.exists():
        return target
    compiler = find_compiler()
    if compiler is None:
        raise OSError("there is no C compiler")
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"partial-{os.getpid()}-{target.name}"
    flags = [*FLAGS, *form.flags, "-shared", "-fPIC", "-s", "-fvisibility=hidden"]
    sources = [str(path) for path in sorted(SOURCES.rglob("*.c"))]
    result = subprocess.run([*compiler, *flags, *sources, "-lm", "-o", str(partial)], capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"the C compiler failed: {result.stderr.strip()[:300]}")
    return partial.replace(target)
