"""Child processes for tests: real kernels, nbval and Python, and the notebooks that they run."""

import os
import queue
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.manager import start_new_kernel

TESTS = Path(__file__).resolve().parents[1]
# Child processes must test this checkout, even where another copy is installed.
IMPORT_PATH = os.pathsep.join([str(TESTS.parent), str(TESTS)])
SHADOWED = TESTS / "support" / "shadowed"


def child_environment(**more):
    """The variables for a child process, without those by which this run of pytest would steer it."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MLX_NOTEBOOK_", "PYTEST_"))}
    inherited["MLX_NOTEBOOK_DISK_CACHE"] = os.environ.get("MLX_NOTEBOOK_DISK_CACHE", "0")
    if "HF_ENDPOINT" in more:
        # Tests run offline, but this child has been given a stand-in for the Hub.
        inherited.pop("HF_HUB_OFFLINE", None)
    # Benchmarks use this function too, and must time the imports that users pay for.
    imports = [IMPORT_PATH, str(SHADOWED)] if "PYTEST_CURRENT_TEST" in os.environ else [IMPORT_PATH]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return inherited | {"PYTHONPATH": os.pathsep.join(imports), "PATH": path} | more


def scripted_setup(pause=0.0):
    """A cell that loads the extension, with a scripted engine that waits `pause` seconds for each token."""
    return f"%load_ext mlx_notebook\nfrom support import scripted\nengine = scripted.install(pause={pause})"


def run_module(module, *arguments, cwd=None, stdin=None, **environment):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    env = child_environment(**environment)
    return subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, timeout=500)


def run_python(code, cwd=None, stdin=None, **environment):
    command, env = [sys.executable, "-c", code], child_environment(**environment)
    return subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, timeout=300)


def nbval(path, *flags, **environment):
    flags = flags if "--nbval-lax" in flags else ("--nbval", *flags)
    for _ in range(2):
        result = run_module("pytest", "-q", "-p", "no:cacheprovider", *flags, path.name, cwd=path.parent, **environment)
        # Jupyter picks a kernel's ports before it binds them, so a test that runs beside this one can take one.
        if "Kernel died before replying" not in result.stdout:
            break
    return result


def failed_cells(result):
    """The numbers of the code cells that failed in a run of `nbval`, counted from 0."""
    assert result.returncode in (0, 1) and "\nERROR " not in result.stdout, result.stdout + result.stderr
    return {int(number) for number in re.findall(r"^FAILED \S+::Cell (\d+)", result.stdout, re.MULTILINE)}


def write_notebook(path, *sources):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)), metadata=kernel), path)
    return path


def edit_cell(path, index, change):
    notebook = nbformat.read(path, 4)
    change(notebook.cells[index])
    nbformat.write(notebook, path)


class Kernel:
    """A real kernel. Code is sent as a headless runner sends it or, given a cell id, as a live front end does."""

    def __init__(self, cwd=None, **environment):
        self._folder = tempfile.TemporaryDirectory()  # Its sweeps are kept in its working directory.
        self.manager, self.client = start_new_kernel(env=child_environment(**environment), cwd=cwd or self._folder.name)
        self.messages = []

    def send(self, code, cell=None, metadata=None):
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": bool(cell)}
        metadata = ({"cellId": cell} if cell else {}) | (metadata or {})
        message = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def until(self, wanted, timeout=120):
        """The first message so far, or to come, for which `wanted` is true."""
        deadline, at = time.monotonic() + timeout, 0
        while True:
            for message in self.messages[at:]:
                if wanted(message):
                    return message
            at = len(self.messages)
            try:
                self.messages.append(self.client.get_iopub_msg(timeout=max(deadline - time.monotonic(), 0.01)))
            except queue.Empty:
                raise AssertionError("the kernel never sent the message") from None

    def outputs(self, request):
        def is_ours(message):
            return message["parent_header"].get("msg_id") == request

        self.until(lambda message: is_ours(message) and message["content"].get("execution_state") == "idle")
        kinds = ("stream", "display_data", "update_display_data", "execute_result", "error")
        return [m["content"] | {"kind": m["msg_type"]} for m in self.messages if is_ours(m) and m["msg_type"] in kinds]

    def run(self, code, cell=None):
        return self.outputs(self.send(code, cell))

    def value(self, expression):
        """The expression as `print` shows it. It must give no other output."""
        outputs = self.run(f"print({expression}, end='')")
        assert {output.get("name") for output in outputs} == {"stdout"}, outputs
        # The kernel flushes on a timer, so one print can arrive as several messages.
        return "".join(output["text"] for output in outputs)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._folder.cleanup()
