"""Loading and unloading a model leaves the user's process as it was."""

import pytest
from support.kernels import run_python
from support.tiny import CONFIGS, write_model

pytestmark = pytest.mark.slow

LOAD = """
import logging, os, resource, threading, mlx_notebook as mn
resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, 4000))
for name in [name for name in os.environ if "TRANSF" in name]:  # Other tests import mlx-vlm, which sets some.
    del os.environ[name]
assert mn.Session({model!r}).send("Hi", max_tokens=1).error is None
print(resource.getrlimit(resource.RLIMIT_NOFILE), [name for name in os.environ if "TRANSF" in name])
for library in ("transformers", "huggingface_hub"):
    for name in ("the user's", "mlx_notebook model"):
        thread = threading.Thread(target=logging.getLogger(f"{{library}}.part").warning, args=[name], name=name)
        thread.start(), thread.join()
"""
COMPILE = """
import mlx.core as mx, mlx_notebook as mn
mx.{switch}_compile()
assert mn.Session({model!r}).send("Hi", max_tokens=1).error is None
print(mn.status().models[0].runner)
mn.unload()
traces = []
compiled = mx.compile(lambda x: traces.append(1) or -x)
[compiled(mx.array(1.0)) for _ in range(5)]
print(len(traces) < 5)
"""


@pytest.mark.parametrize(("soft", "afterwards"), [(4000, 4000), (256, 2048)])
def test_limits_are_only_raised_and_the_users_own_warnings_still_show(tiny, soft, afterwards):
    result = run_python(LOAD.format(model=tiny, soft=soft), CI="")
    assert result.stdout == f"({afterwards}, 4000) []\n", result.stderr
    assert result.stderr.count("the user's") == 2 and "mlx_notebook model" not in result.stderr


@pytest.mark.parametrize(("switch", "is_on"), [("enable", True), ("disable", False)])
def test_compilation_is_left_as_the_user_set_it(tmp_path, switch, is_on):
    result = run_python(COMPILE.format(model=write_model(tmp_path, CONFIGS["gpt_oss"]), switch=switch))
    assert result.stdout.split() == ["mlx-lm", str(is_on)], result.stderr
