"""The C on its own: under the sanitisers, and in every form, all of which must give the same bits."""

import os
import platform
import subprocess
from pathlib import Path

import pytest
from support.fused import on_linux_cpus
from support.needs import program

from mlx_notebook.engine.runners.cpu import compiler, kernels

pytestmark = [on_linux_cpus, pytest.mark.slow]
SOURCES = [
    Path(__file__).with_name("exercise_kernels.c"),
    *compiler.SOURCES.glob("*.c"),
    *compiler.SOURCES.glob("fused/*.c"),
]
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
SANITISERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build(folder, *flags, cc="cc"):
    command = [program(cc), *compiler.FLAGS, *flags, f"-I{compiler.SOURCES}", *SOURCES, "-lm"]
    result = subprocess.run([*command, "-o", folder / "exercise"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder / "exercise"


def hashes(*command, threads):
    # The program frees little, since it soon exits.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run([*command, str(threads)], capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.fixture(scope="module")
def sanitised(tmp_path_factory):
    return build(tmp_path_factory.mktemp("sanitised"), *kernels.best_form().flags, *SANITISERS)


@pytest.fixture(scope="module")
def expected(sanitised):
    return hashes(sanitised, threads=1)


@pytest.mark.parametrize("threads", [2, 7])
def test_the_sanitisers_find_nothing_and_threads_change_no_bit(sanitised, expected, threads):
    assert len(set(expected)) == 6 and hashes(sanitised, threads=threads) == expected


@pytest.mark.parametrize("form", compiler.FORMS.get(platform.machine(), ()), ids=lambda form: form.name)
def test_each_form_for_this_architecture_gives_the_same_bits(tmp_path, expected, form):
    can_run = form in kernels.usable_forms()
    # The packaging test builds every form as it is shipped, so one that cannot run here need not be optimised.
    built = build(tmp_path, *form.flags, *WARNINGS, *([] if can_run else ["-O0"]))
    if not can_run:
        pytest.skip(f"it compiles, but this processor lacks {form.name}")
    assert hashes(built, threads=2) == expected


def test_the_portable_form_at_the_widest_vectors_gives_the_same_bits(tmp_path, expected):
    assert hashes(build(tmp_path, "-O0", "-Wno-psabi", "-DPORTABLE_LANES=16"), threads=2) == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm runs its own form above")
def test_neon_under_an_emulator_gives_the_same_bits(tmp_path, expected):
    built = build(tmp_path, "-static", cc="aarch64-linux-gnu-gcc")
    assert hashes(program("qemu-aarch64"), built, threads=2) == expected
