"""JupyterLab with no copy of the extension, as when its server runs in another environment."""

import pytest
from playwright.sync_api import expect
from support import needs
from support.kernels import scripted_setup
from support.lab import NOTEBOOK, start_lab

expect.set_options(timeout=30_000)

SHOW = "print(*[m['content'] for m in __import__('mlx_notebook').sessions['default'].messages][::2])"
LONG = "%%chat\n" + " ".join(f"w{number}" for number in range(3000))


@pytest.mark.slow
def test_run_all_ends_in_the_notebooks_order_and_a_restart_keeps_the_text(tmp_path):
    with start_lab(tmp_path, needs.chromium(), extension=False) as lab:
        lab.create("plain.ipynb", scripted_setup(0.02), "%%chat\nA", "%%chat\nB", "%%chat\nC", SHOW)
        lab.run_all()
        expect(lab.output(4)).to_have_text("A B C")
        lab.select(3)
        lab.command("notebook:move-cell-up")
        lab.run_all()
        expect(lab.output(4)).to_have_text("A C B")
        lab.run(3, LONG)
        expect(lab.live(3)).to_contain_text("w20 ")
        lab.page.evaluate(f"() => {NOTEBOOK}.sessionContext.restartKernel()")
        expect(lab.output(3)).to_contain_text("kernel has gone")
        expect(lab.output(3)).to_contain_text("w20 ")
