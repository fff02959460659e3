"""A private JupyterLab on loopback, driven through Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SUPPORT = Path(__file__).parent
COLAB_STACK = Path(sys.prefix, "colab")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
TIMEOUT_MS = 180_000
KERNEL_IDLE = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.status === 'idle' && kernel.connectionStatus === 'connected';
}"""


def _write_settings(folder, theme):
    settings = {
        "apputils-extension/notification": {"fetchNews": "false"},
        "apputils-extension/themes": {"theme": f"JupyterLab {theme}"},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        path = folder / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))


def _environment(home, overlay):
    kernel = home / "data/kernels/tested"
    kernel.mkdir(parents=True)
    spec = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "Python",
        "language": "python",
        "env": {"PYTHONPATH": os.pathsep.join(map(str, filter(None, [overlay, SUPPORT, SUPPORT.parent.parent])))},
    }
    (kernel / "kernel.json").write_text(json.dumps(spec))
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR"]
    paths = [home / "data", *([overlay / "share/jupyter"] if overlay else [])]
    return (
        os.environ
        | {name: str(home / name) for name in names}
        | {"JUPYTER_PATH": os.pathsep.join(map(str, paths)), "JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}
    )


@contextlib.contextmanager
def _server(folder, theme, overlay):
    home, token = folder / ".lab", secrets.token_hex()
    _write_settings(home / "settings", theme)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"),
        f"--IdentityProvider.token={token}",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LabApp.expose_app_in_browser=True",
    ]
    log = home / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=_environment(home, overlay), stdout=output, stderr=output)
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(300):
            with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/api", timeout=5):
                break
            time.sleep(0.2)
        else:
            raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
        yield f"http://127.0.0.1:{port}/lab/tree/test.ipynb?token={token}"
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def browser_page(width=1200, height=2200, **options):
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.set_default_timeout(TIMEOUT_MS)
        yield page


@contextlib.contextmanager
def notebook_page(folder, cells, theme="Light", overlay=None, outputs=(), **options):
    """A page with a new notebook of these cells, each with `outputs`. `overlay` is a folder of other packages."""
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(cell, outputs=list(outputs)) for cell in cells]
    )
    notebook.metadata.kernelspec = {"name": "tested", "display_name": "Python", "language": "python"}
    nbformat.write(notebook, folder / "test.ipynb")
    with _server(folder, theme, overlay) as url, browser_page(**options) as page:
        page.goto(url)
        page.wait_for_function(KERNEL_IDLE)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        yield page


def command(page, name):
    page.evaluate("async name => { await jupyterapp.commands.execute(name) }", name)


def run_next_cell(page):
    page.wait_for_function(KERNEL_IDLE)
    command(page, "notebook:run-cell-and-select-next")


def open_tab(dashboard, title):
    dashboard.locator(".widget-tab li", has_text=title).first.click()


def press(page, label):
    page.locator(".amp").get_by_role("button", name=label, exact=True).first.click()
