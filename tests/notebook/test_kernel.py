"""The magics in a real kernel, and the protocol that live front ends see."""

import time

import pytest
from support.kernels import Kernel, scripted_setup

from mlx_notebook.notebook.views.live_view import WIDGET_TYPE

LONG = "word " * 3000


@pytest.fixture(scope="module")
def shared_kernel():
    kernel = Kernel()
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run(scripted_setup(pause=0.01) + "\nimport mlx_notebook as mn; mn.sessions.clear()")
    shared_kernel.messages.clear()
    return shared_kernel


def of_type(kind):
    return lambda message: message["msg_type"] == kind


@pytest.mark.slow
def test_loading_the_extension_imports_nothing_heavy_and_starts_no_thread():
    kernel = Kernel()
    try:
        kernel.run("import sys, threading; before = set(threading.enumerate())")
        assert kernel.run("%load_ext mlx_notebook") == []
        assert kernel.value("{'mlx', 'mlx_lm', 'transformers'} & set(sys.modules)") == "set()"
        assert kernel.value("set(threading.enumerate()) - before") == "set()"
    finally:
        kernel.close()


def test_live_streams_then_saves_the_same_bundle_that_headless_displays(kernel):
    cell = "%%chat --once\n**Some** words to say"
    (headless,) = kernel.run(cell)
    assert not any(map(of_type("comm_open"), kernel.messages))
    shown = kernel.run(cell, cell="a")[0]
    assert set(shown["data"]) == {"text/plain", WIDGET_TYPE} and "before it finished" in shown["data"]["text/plain"]
    final = kernel.until(of_type("update_display_data"))["content"]
    assert (final["transient"], final["data"]) == (shown["transient"], headless["data"])
    widget = shown["data"][WIDGET_TYPE]["model_id"]
    kernel.until(lambda message: message["msg_type"] == "comm_close" and message["content"]["comm_id"] == widget)
    deltas = [m["content"]["data"].get("content") for m in kernel.messages if m["msg_type"] == "comm_msg"]
    numbers = [delta["number"] for delta in deltas if delta]
    assert numbers == list(range(1, len(numbers) + 1)) and numbers


def test_a_mistake_is_a_real_error_output_of_one_line(kernel):
    (output,) = kernel.run("%%chat --tmep 1\nq")
    assert (output["kind"], output["traceback"]) == (
        "error",
        ["ChatError: There is no option --tmep. Did you mean --temp?"],
    )


def interrupt(kernel, code, cell):
    request = kernel.send(code, cell)
    kernel.until(lambda m: m["msg_type"] == "execute_input" and m["parent_header"]["msg_id"] == request)
    time.sleep(0.5)
    kernel.manager.interrupt_kernel()
    (error,) = (output for output in kernel.outputs(request) if output.get("ename") == "KeyboardInterrupt")
    time.sleep(0.2)  # the kernel refuses what arrives just after an error
    return error


@pytest.mark.parametrize("cell", [None, "a"])
def test_interrupting_a_blocking_magic_cancels_its_turn(kernel, cell):
    interrupt(kernel, f"%%chat --wait -o r\n{LONG}", cell)
    assert kernel.value("r.finish_reason, mn.sessions['default'].messages") == "cancelled []"


@pytest.mark.parametrize("code", ["r.text", "%chat wait"])
def test_interrupting_a_wait_ends_only_the_wait(kernel, code):
    kernel.run(f"%%chat -o r\n{LONG}", cell="a")
    assert "%chat stop" in interrupt(kernel, code, "b")["evalue"]
    assert kernel.value("r.done") == "False"


@pytest.mark.parametrize("running", [None, "import time; time.sleep(60)"])
def test_the_kernels_interrupt_stops_what_is_streaming(kernel, running):
    kernel.run(f"%%chat -o r\n{LONG}", cell="a")
    if running:
        interrupt(kernel, running, "b")
    else:
        time.sleep(0.2)  # The kernel reports that it is idle just before it is.
        kernel.manager.interrupt_kernel()
    kernel.until(lambda m: "the kernel was interrupted" in m["content"].get("data", {}).get("text/plain", ""), 20)
    assert kernel.value("r.finish_reason") == "cancelled"


@pytest.mark.slow
def test_a_real_engine_is_unloaded_reloaded_and_restarted_cleanly_during_generation(tiny, capfd):
    kernel, endless = Kernel(), f"%%chat -m {tiny} --regex [a-z]{{4000}} -o r\nGo"
    try:
        kernel.run("%load_ext mlx_notebook\nimport threading")
        for command in ("%reload_ext", "%unload_ext"):
            kernel.run(endless, cell="a")
            kernel.run(f"next(r.stream())\n{command} mlx_notebook")
            assert "mlx_notebook" not in kernel.value("threading.enumerate()")
            assert kernel.value("r.finish_reason") == "cancelled"
        assert kernel.value("get_ipython().find_cell_magic('chat')") == "None"
        kernel.run("%load_ext mlx_notebook")
        kernel.run(endless, cell="a")
        kernel.run("next(r.stream())")
        process = kernel.manager.provisioner.process
        kernel.client.shutdown(restart=True)
        assert process.wait(60) == 0
    finally:
        kernel.close()
    assert "Traceback" not in capfd.readouterr().err
