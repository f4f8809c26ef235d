"""The page on a server of its own, and headless Chromium to look at it."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

APP = Path(__file__).resolve().parents[2] / "calc" / "app.py"
PATIENCE_SECONDS = 120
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


def visit(page, address, **settings):
    page.set_default_timeout(PATIENCE_SECONDS * 1000)
    page.goto(f"{address}/?{urlencode(settings)}")
    page.get_by_role("tab", name="Overview").wait_for()
    settle(page)


def settle(page):
    """Wait until the script has ended and its charts are drawn."""
    page.wait_for_timeout(300)
    page.locator('[data-testid="stApp"][data-test-script-state="notRunning"]').wait_for()
    page.locator('[data-testid="stSkeleton"]').first.wait_for(state="detached")
    page.locator('[data-testid="stVegaLiteChart"]:not(:has(svg, canvas))').first.wait_for(state="detached")


def enter(page, label, text):
    field = page.get_by_label(label, exact=True)
    field.fill(text)
    field.press("Enter")


def choose(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.keyboard.type(option)
    page.get_by_role("option", name=option).first.click()


def upload(page, name, content):
    page.locator("input[type=file]").set_input_files({"name": name, "mimeType": "", "buffer": content})


def download(page, button):
    with page.expect_download() as started:
        button.click()
    return started.value.path().read_text(encoding="utf-8-sig")


def verdict(page):
    return expect(page.locator(".st-key-verdict"))
