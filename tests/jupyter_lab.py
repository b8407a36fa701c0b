"""A real JupyterLab on loopback, driven through Chromium. The browser tests and a benchmark share it."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import nbformat
from playwright.sync_api import Page, expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE = 120  # seconds; only a failure takes this long
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false"},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


@dataclass
class Lab:
    page: Page
    folder: Path
    url: str
    token: str
    workspace: str = "first"

    def open(self, name, cells=None):
        """Open a notebook, made of `cells` if they are given, and wait for its kernel."""
        if cells is not None:
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(notebook, self.folder / name)
        self.page.goto(f"{self.url}lab/workspaces/{self.workspace}/tree/{name}?reset&token={self.token}")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name):
        self.page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)

    def run_cell(self, number):
        """Start a cell without waiting for it, and return its output area."""
        self.page.evaluate(
            "n => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = n }", number
        )
        self.command("notebook:run-cell")
        return self.output(number)

    def output(self, number):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(number).locator(".jp-Cell-outputArea")

    def execution_count(self, number):
        """The number in brackets beside a cell, once it has run."""
        prompt = self.page.locator(".jp-Notebook .jp-Cell").nth(number).locator(".jp-InputPrompt")
        expect(prompt).to_have_text(re.compile(r"\[\d+\]"))
        return int(prompt.inner_text().strip("[]:"))

    @contextmanager
    def another_tab(self):
        with _new_page(self.page.context.browser) as page:
            yield replace(self, page=page, workspace="second")

    def save(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")


@contextmanager
def jupyter_lab(folder):
    """The server keeps its settings, kernels and history in `folder`, apart from the user's own."""
    private = folder / ".jupyter"
    for name, values in SETTINGS.items():
        file = private / "config/lab/user-settings" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    token = secrets.token_hex(16)
    places = {f"JUPYTER_{kind.upper()}_DIR": str(private / kind) for kind in ("config", "data", "runtime")}
    environment = {**os.environ, **places, "IPYTHONDIR": str(private / "ipython"), "JUPYTER_TOKEN": token}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    options += ["--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None"]
    options += ["--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (private / "server.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        url = _address(server, private)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM)
            expect.set_options(timeout=PATIENCE * 1000)
            yield Lab(_new_page(browser), folder, url, token)
            browser.close()
    finally:
        server.terminate()
        server.wait()


def _new_page(browser):
    page = browser.new_page(viewport={"width": 1400, "height": 1200})
    page.set_default_timeout(PATIENCE * 1000)
    return page


def _address(server, private):
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        log = (private / "server.log").read_text()
        if "is running at" in log:
            [file] = (private / "runtime").glob("jpserver-*.json")
            return json.loads(file.read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(private / 'server.log').read_text()}")
