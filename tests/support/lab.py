"""A real JupyterLab on loopback, in Chromium."""

import json
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support.kernels import child_environment, write_notebook
from support.needs import REPOSITORY

NOTEBOOK = "jupyterapp.shell.currentWidget"
MODULES = {"lab": "jupyterlab", "notebook": "notebook"}
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}


@contextmanager
def start_lab(folder, chromium, extension=True, app="lab"):
    """Yields a Lab with this checkout's JupyterLab extension or, if `extension` is false, with no copy of it.

    With `app="notebook"` the page is Notebook 7's.
    """
    home, token = folder / ".jupyter", secrets.token_hex(16)
    (home / "labconfig").mkdir(parents=True)
    page_config = {"disabledExtensions": {"mlx-notebook": not extension}}
    (home / "labconfig" / "page_config.json").write_text(json.dumps(page_config))
    for name, values in SETTINGS.items():
        path = home / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    env = child_environment(
        JUPYTER_CONFIG_DIR=str(home),
        JUPYTER_RUNTIME_DIR=str(home / "runtime"),
        JUPYTERLAB_SETTINGS_DIR=str(home / "settings"),
        JUPYTERLAB_WORKSPACES_DIR=str(home / "workspaces"),
        JUPYTER_TOKEN=token,
    )
    command = [sys.executable, "-m", MODULES[app], "--no-browser", "--allow-root", "--expose-app-in-browser"]
    command += ["--ip=127.0.0.1", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    # This folder is searched first, so the checkout's extension hides one that is installed.
    for each in ("LabApp", "JupyterNotebookApp"):
        command += [f"--{each}.extra_labextensions_path={REPOSITORY / 'js' / 'labextensions'}"]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while "is running at" not in (home / "log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.1)
        url = json.loads(next((home / "runtime").glob("jpserver-*.json")).read_text())["url"]
        with sync_playwright() as playwright:
            flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
            browser = playwright.chromium.launch(executable_path=chromium, args=flags)
            yield Lab(browser, folder, url, token, app)
            browser.close()
    finally:
        server.terminate()
        server.wait(30)


class Lab:
    def __init__(self, browser, folder, url, token, app):
        self._is_lab = app == "lab"
        self.folder, self.url, self._token = folder, url, token
        self.log = folder / ".jupyter" / "log"
        permissions = ["clipboard-read", "clipboard-write"]
        self.page = browser.new_context(viewport={"width": 1100, "height": 1000}, permissions=permissions).new_page()
        self.page.set_default_timeout(90_000)
        self.outside_requests, self.page_errors = [], []
        self.page.route(lambda address: address.startswith("http") and not address.startswith(url), self._refuse)
        self.page.on("pageerror", lambda error: self.page_errors.append(error))
        self.page.on("dialog", lambda dialog: dialog.accept())

    def _refuse(self, route):
        self.outside_requests.append(route.request.url)
        route.abort()

    def create(self, name, *sources):
        return self.open(write_notebook(self.folder / name, *sources).name)

    def open(self, name):
        if is_open := self.page.url.startswith(self.url):
            self.close()
        if is_open and self._is_lab:
            self.page.evaluate("path => jupyterapp.commands.execute('docmanager:open', {path}).then(() => {})", name)
        else:
            self.page.goto(f"{self.url}{'lab/tree' if self._is_lab else 'notebooks'}/{name}?token={self._token}")
        self.wait_for_kernel(name)
        return self.folder / name

    def close(self):
        self.page.evaluate(
            f"""async isLab => {{
                const panel = {NOTEBOOK};
                await panel.sessionContext?.shutdown();
                if (isLab) panel.dispose();
            }}""",
            self._is_lab,
        )

    def wait_for_kernel(self, name):
        self.page.wait_for_function(
            f"""name => window.jupyterapp && {NOTEBOOK}?.context?.path === name
                && {NOTEBOOK}.sessionContext.session?.kernel?.status === 'idle'""",
            arg=name,
        )

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run_all(self):
        self.command("notebook:run-all-cells")

    def select(self, index):
        self.page.evaluate(
            f"i => {{ {NOTEBOOK}.content.deselectAll(); {NOTEBOOK}.content.activeCellIndex = i }}", index
        )

    def run(self, index, source=None):
        if source is not None:
            script = f"([i, text]) => {NOTEBOOK}.content.widgets[i].model.sharedModel.setSource(text)"
            self.page.evaluate(script, [index, source])
        self.select(index)
        self.command("notebook:run-cell")

    def save(self):
        self.page.evaluate(f"() => {NOTEBOOK}.context.save()")

    def output(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def live(self, index):
        return self.output(index).locator(".mlxn-live")

    def final(self, index):
        """Waits for the saved output to take the live view's place."""
        final = self.output(index).locator(".jp-RenderedHTML .mlxn")
        final.wait_for()
        return final
