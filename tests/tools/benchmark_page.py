"""The page's server: its work for a click, and its memory under use.

    python -m tests.tools.benchmark_page                 a changed batch, against a rerun. Needs Chromium
    python -m tests.tools.benchmark_page soak [MINUTES]  its resident memory while four visitors use it

Times are the processor's, of a real server that a browser drives on Overview. The two kinds of run take turns, so that
both meet the same disturbances, and no batch comes twice.

The soak's visitors speak the page's protocol without a browser. Each opens a random model on a random card, goes
through random views and batches, and leaves for the next. They pause, so that the server is busy half of the time.
"""

import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import psutil
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

from calc import graph
from calc.devices import cards
from calc.ui.faults import FAULT
from calc.ui.page import VIEWS
from tests.page import browser

JOBS = {
    "ResNet-50, training": {"model": "resnet50"},
    "Llama 3.1 8B, full fine-tuning": {"model": "llama3_1_8b"},
    "Llama 3.1 8B, QLoRA": {"model": "llama3_1_8b", "lora": 16, "quantize": "int4-double", "checkpointing": "blocks"},
    "Llama 3.1 8B, generating": {"model": "llama3_1_8b", "mode": "infer", "generate": 256},
    "Llama 3.1 8B, serving": {"model": "llama3_1_8b", "mode": "infer", "loop": "vllm", "context": 8192},
}
WARM_UP, ROUNDS = 2, 10
VISITORS, CLICKS, BUSY = 4, 8, 0.5
TASKS = ({}, {"lora": 16}, {"mode": "infer"}, {"mode": "infer", "loop": "vllm"})


def used(server):
    """Once it is idle: Streamlit still collects garbage after it has told the browser that the run is over."""
    earlier = None
    while (now := sum(server.cpu_times()[:2])) != earlier:
        earlier = now
        time.sleep(0.15)
    return now


def work(server, page, act):
    start = used(server)
    with browser.next_run(page):
        act()
    return used(server) - start


def measure(server, page):
    """The mean seconds of a rerun and of a changed batch."""
    reruns, changes = [], []
    for batch in range(2, 2 + WARM_UP + ROUNDS):
        changes.append(work(server, page, lambda batch=batch: browser.enter(page, "Batch", str(batch))))
        page.get_by_label("Batch", exact=True).blur()
        reruns.append(work(server, page, lambda: page.keyboard.press("r")))
    return sum(reruns[WARM_UP:]) / ROUNDS, sum(changes[WARM_UP:]) / ROUNDS


def click(socket, settings):
    """Ask for a run, and read to its end."""
    socket.send(BackMsg(rerun_script={"query_string": urlencode(settings)}).SerializeToString())
    while not ForwardMsg.FromString(frame := socket.recv()).HasField("script_finished"):
        if FAULT.encode() in frame:
            print(f"A fault at {urlencode(settings)}", flush=True)


def soak(minutes=20):
    with tempfile.TemporaryDirectory() as home, browser.server(home) as address:
        (server,), clicks = psutil.Process().children(), []
        stream = f"{address.replace('http', 'ws')}/_stcore/stream"
        with connect(stream, max_size=None, proxy=None) as socket:
            click(socket, {})
        start, before = time.monotonic(), used(server)

        def elapsed():
            return time.monotonic() - start

        def visit(pick):
            while elapsed() < 60 * minutes:
                job = {"model": pick(graph.gallery_names()), "gpu": pick(cards()).id, **pick(TASKS)}
                with connect(stream, max_size=None, proxy=None, ping_interval=None) as socket:
                    for _ in range(CLICKS):
                        click(socket, job | {"view": pick([*VIEWS]), "batch": pick(range(1, 65))})
                        clicks.append(job)
                        time.sleep(max(1, (sum(server.cpu_times()[:2]) - before) / BUSY - elapsed()))
                        if elapsed() > 60 * minutes:
                            return

        with ThreadPoolExecutor(VISITORS) as pool:
            visits = [pool.submit(visit, random.Random(seed).choice) for seed in range(VISITORS)]
            for minute in range(minutes + 1):
                time.sleep(max(0, 60 * minute - elapsed()))
                print(f"{minute} min: {server.memory_info().rss / 1e6:.0f} MB after {len(clicks)} clicks", flush=True)
            for each in visits:
                each.result()


def main():
    with tempfile.TemporaryDirectory() as home, browser.server(home) as address:
        (server,) = psutil.Process().children()
        with browser.chromium() as chromium:
            page = chromium.new_page(viewport={"width": 1366, "height": 768})
            for title, settings in JOBS.items():
                browser.visit(page, address, **settings, gpu="a100-80gb")
                rerun, change = measure(server, page)
                print(f"{title}: {change * 1000:.0f} ms against {rerun * 1000:.0f} ms, {change / rerun:.1f} times")


if __name__ == "__main__":
    soak(*map(int, sys.argv[2:])) if sys.argv[1:2] == ["soak"] else main()
