"""Start JupyterLab as a learner does, and drive it in Chromium."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import pytest
from jupyter_client import BlockingKernelClient
from jupyter_server.services.kernels.kernelmanager import ServerKernelManager

from scripts.forked_kernels import ForkingManager

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"

CLOSE = """async () => {
    await window.jupyterapp.serviceManager.sessions.shutdownAll();
    [...window.jupyterapp.shell.widgets("main")].filter(widget => widget.context).forEach(widget => widget.dispose());
}"""


class ForkingServerManager(ForkingManager, ServerKernelManager):
    pass


def chromium():
    names = (os.environ.get("ACCUMLAB_CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    found = next(filter(None, map(shutil.which, names)), None)
    if not found and os.environ.get("ACCUMLAB_REQUIRE_BROWSER"):
        pytest.fail("ACCUMLAB_REQUIRE_BROWSER is set, and there is no Chromium on PATH")
    return found or pytest.skip("no Chromium on PATH; install it, or name it in ACCUMLAB_CHROMIUM")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def jupyterlab(folder, python=sys.executable, theme="JupyterLab Light", forks_kernels=False):
    """Yields the server's address and token. Its settings live in `folder`, so the user's own are left alone."""
    settings = folder / "settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    notebook = settings.with_name("notebook-extension")
    notebook.mkdir(exist_ok=True)
    (notebook / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')  # render cells out of view too
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (settings / "themes.jupyterlab-settings").write_text(json.dumps({"theme": theme}))
    names = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
    }
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        python,
        "-m",
        "accumlab",
        "lab",
        "lessons",
        "--no-browser",
        "--port",
        str(port),
        "--LabApp.expose_app_in_browser=True",
    ]
    if forks_kernels:
        command.append(f"--MappingKernelManager.kernel_manager_class={__name__}.ForkingServerManager")
    with (folder / "log").open("w") as log:
        environment = {**os.environ, **{name: str(folder / part) for name, part in names.items()}}
        server = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 120
        # The server logs its address a moment before it listens there.
        while "is running at" not in (folder / "log").read_text() or not listens(port):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.2)
        info = json.loads(next((folder / "runtime").glob("jpserver-*.json")).read_text())
        assert info["port"] == port
        yield info["url"], info["token"]
    finally:
        server.terminate()
        server.wait(30)


@contextmanager
def page_at(address, width=1300, height=1000):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=FLAGS)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(180_000)
        page.goto(address)
        yield page
        browser.close()


def wait_for(page, condition, **options):
    """Playwright would ask at every frame, which takes a core from the kernel."""
    page.wait_for_function(condition, polling=200, **options)


def run_all(page):
    wait_for(page, IDLE)
    command(page, "notebook:run-all-cells")


def command(page, name):
    """Returns when the command has finished."""
    page.evaluate("async name => { await window.jupyterapp.commands.execute(name) }", name)


@contextmanager
def kernel_of(page, folder):
    """Yields a function that runs code in the notebook's kernel, and returns the name of what it raised, or None.

    The notebook is closed first, because JupyterLab would take longer to follow most cells than the kernel to run them.
    """

    def error_from(source):
        return client.execute_interactive(source, allow_stdin=False, output_hook=lambda _: None)["content"].get("ename")

    kernel = page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.session.kernel.id")
    page.evaluate("window.jupyterapp.shell.currentWidget.dispose()")
    client = BlockingKernelClient()
    client.load_connection_file(str(folder / "runtime" / f"kernel-{kernel}.json"))
    client.start_channels()
    try:
        client.wait_for_ready()
        yield error_from
    finally:
        client.stop_channels()


@contextmanager
def lab_at(server, **size):
    """JupyterLab in an empty workspace, with the file browser open."""
    address, token = server
    with page_at(f"{address}lab/workspaces/{uuid.uuid4().hex}?token={token}", **size) as page:
        wait_for(page, "window.jupyterapp")
        page.evaluate("async () => { await window.jupyterapp.restored }")
        yield page


@contextmanager
def opened(page, name):
    """Opens a notebook, as a double click does. It closes unsaved as the block ends, and its kernel ends too."""
    page.evaluate("async path => { await window.jupyterapp.commands.execute('docmanager:open', {path}) }", name)
    wait_for(page, IDLE)
    try:
        yield page
    finally:
        page.evaluate(CLOSE)


@contextmanager
def notebook_at(server, name, **size):
    with lab_at(server, **size) as page, opened(page, name):
        yield page


def drag(page, panel, seconds=1):
    """Drags a panel's first slider to its end. Returns how many pictures came while the button was held down."""
    handle = panel.locator(".noUi-handle").first
    handle.hover()
    grip, track = handle.bounding_box(), panel.locator(".noUi-base").first.bounding_box()
    start, end, y = grip["x"] + grip["width"] / 2, track["x"] + track["width"], grip["y"] + grip["height"] / 2
    panel.evaluate("panel => { window.pictures = 0; panel.querySelector('img').onload = () => window.pictures++ }")
    page.mouse.down()
    began = time.monotonic()
    while (done := (time.monotonic() - began) / seconds) < 1:
        page.mouse.move(start + done * (end - start), y)
        time.sleep(0.01)
    pictures = page.evaluate("window.pictures")
    page.mouse.move(end, y)
    page.mouse.up()
    return pictures
