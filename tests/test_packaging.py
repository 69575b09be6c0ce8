"""The package as users get it: built with no Node, and used far from the checkout."""

import json
import platform
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.kernels import run_module, run_python
from support.needs import REPOSITORY

from mlx_notebook.engine.runners.cpu.compiler import FORMS

USE = """
import sys
sys.path.insert(0, SITE)
import IPython, mlx_notebook as mn
from mlx_notebook.notebook.views.widget import LiveWidget

shell = IPython.InteractiveShell.instance()
shell.run_cell("%load_ext mlx_notebook")
shell.run_cell(f"%%chat -m {MODEL} --choice works\\nHi")
print(mn.__file__.startswith(SITE), "catch_up" in LiveWidget._esm, mn.status().backend)
"""


@pytest.mark.slow
def test_a_wheel_built_from_the_source_archive_works_outside_the_checkout(tiny, tmp_path):
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=REPOSITORY, text=True).strip("\0").split("\0")
    for name in tracked:
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, tmp_path / "source" / name)
    built = run_module("build", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
    assert "mlx_notebook/py.typed" in names and any(name.endswith("LICENSE") for name in names)
    assert sum(name.endswith(".so") for name in names) == (
        len(FORMS[platform.machine()]) if sys.platform == "linux" else 0
    )
    (extension,) = (tmp_path / "site").glob("*.data/data/share/jupyter/labextensions/mlx-notebook")
    manifest = json.loads((extension / "package.json").read_text())
    assert (extension / manifest["jupyterlab"]["_build"]["load"]).is_file()
    assert f"mlx_notebook-{manifest['version']}.dist-info/METADATA" in names
    result = run_python(f"SITE, MODEL = {str(tmp_path / 'site')!r}, {tiny!r}\n{USE}", cwd=tmp_path, PATH="")
    assert "\nworks\nTrue True " in result.stdout, result.stderr
    assert result.stdout.split("True True ")[1].strip() in ("CPU (tuned)", "Metal", "CUDA")


def test_the_bundles_load_nothing_from_elsewhere():
    bundles = [path.read_text() for path in (REPOSITORY / "mlx_notebook/static").iterdir()]
    assert len(bundles) == 6
    assert not [word for text in bundles for word in ("://", "import(", "@import", "url(") if word in text]


def test_the_built_extension_names_no_host_and_no_folder_of_the_machine_that_built_it():
    files = [path.read_text() for path in (REPOSITORY / "js/labextensions").rglob("*") if path.is_file()]
    assert any("mlx-notebook:prose" in text for text in files)
    assert not [word for text in files for word in ("://", "node_modules", str(REPOSITORY)) if word in text]
