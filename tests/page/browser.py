"""The page on a server of its own, and headless Chromium to look at it."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

import pytest
from playwright.sync_api import expect, sync_playwright
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

from tests.page.driving import APP

PATIENCE_SECONDS = int(os.environ.get("VRAMPLAN_PATIENCE", 120))
expect.set_options(timeout=PATIENCE_SECONDS * 1000)

_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def find_chromium():
    """$VRAMPLAN_CHROMIUM, or one on PATH, or None."""
    return os.environ.get("VRAMPLAN_CHROMIUM") or next(filter(None, map(shutil.which, _BROWSERS)), None)


def require_chromium():
    """Skip the test without it. In CI, where a skip would go unnoticed, fail it."""
    if find_chromium() is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("There is no Chromium on PATH or in $VRAMPLAN_CHROMIUM.")


@contextmanager
def server(home, variables=None, port=0):
    """The address of `streamlit run calc/app.py`, run from a folder that has no settings of its own."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "streamlit", "run", APP, f"--server.port={port}", "--server.headless=true"]
    environment = os.environ | {"VRAMPLAN_HOME": str(home), "OMP_NUM_THREADS": "1"} | (variables or {})
    with subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            _wait_for(port, process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _wait_for(port, process):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise RuntimeError("The page's server did not start.")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        yield browser
        browser.close()


class _Runs:
    """The script's runs, from the page's socket. The page itself looks idle until the server has begun one."""

    def __init__(self, page):
        self.asked = self.begun = self.ended = 0  # the requests made, and how many a run had seen as it began or ended
        page.on("websocket", self._listen)

    def _listen(self, connection):
        connection.on("framesent", self._sent)
        connection.on("framereceived", self._received)

    def _sent(self, frame):
        self.asked += BackMsg.FromString(frame).HasField("rerun_script")

    def _received(self, frame):
        message = ForwardMsg.FromString(frame)
        if message.HasField("new_session"):
            self.begun = self.asked
        elif message.HasField("script_finished") and message.script_finished != ForwardMsg.FINISHED_EARLY_FOR_RERUN:
            self.ended = self.begun


_runs = WeakKeyDictionary()


def until(page, condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "The page never got there."
        page.wait_for_timeout(25)


@contextmanager
def next_run(page):
    """Around something that makes the script run. It waits until that run is drawn."""
    runs = _runs[page]
    before = runs.asked
    yield
    until(page, lambda: runs.asked > before)
    settle(page)


def visit(page, address, **settings):
    if page not in _runs:
        _runs[page] = _Runs(page)
    page.set_default_timeout(PATIENCE_SECONDS * 1000)
    page.goto(f"{address}/?{urlencode(settings)}")
    page.get_by_role("tab", name="Overview").wait_for()
    settle(page)


def settle(page):
    """Wait until the script has ended and its charts are drawn."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")  # a widget has sent its value
    until(page, lambda: _runs[page].ended == _runs[page].asked)
    page.locator('[data-testid="stApp"][data-test-script-state="notRunning"]').wait_for()
    page.locator('[data-testid="stSkeleton"]').first.wait_for(state="detached")
    page.locator('[data-testid="stVegaLiteChart"]:not(:has(svg, canvas))').first.wait_for(state="detached")


def enter(page, label, text):
    field = page.get_by_label(label, exact=True)
    field.fill(text)
    field.press("Enter")


def until_still(page):
    page.wait_for_function("document.getAnimations().every(each => each.playState != 'running')")


def choose(page, label, option):
    until_still(page)  # a fold that is still opening moves the list under the click
    page.get_by_role("combobox", name=label).click()
    page.keyboard.type(option)
    page.get_by_role("option", name=option).first.click()


def upload(page, name, content):
    with next_run(page):
        page.locator("input[type=file]").set_input_files({"name": name, "mimeType": "", "buffer": content})


def download(page, button):
    with page.expect_download() as started:
        button.click()
    return started.value.path().read_text(encoding="utf-8-sig")


def column(page, heading):
    """From the table that the grid's canvas holds for screen readers, which has the rows that are in view."""
    grid = page.get_by_test_id("stDataFrame").first
    expect(grid.locator("th", has_text=heading)).to_have_count(1)
    place = [each.lstrip("↑↓ ") for each in grid.locator("th").all_text_contents()].index(heading) + 1
    return grid.locator(f"tbody td:nth-child({place})").all_text_contents()


def main(page):
    return expect(page.get_by_test_id("stMain"))


def verdict(page):
    return expect(page.locator(".st-key-verdict"))
