"""The server's work for a changed batch on Overview, against a rerun that changes nothing. Needs Chromium.

    python -m tests.tools.benchmark_page

Times are the processor's, of a real server that a browser drives. The two kinds of run take turns, so that both meet
the same disturbances, and no batch comes twice.
"""

import tempfile
import time

import psutil

from tests.page import browser

JOBS = {
    "ResNet-50, training": {"model": "resnet50"},
    "Llama 3.1 8B, full fine-tuning": {"model": "llama3_1_8b"},
    "Llama 3.1 8B, QLoRA": {"model": "llama3_1_8b", "lora": 16, "quantize": "int4-double", "checkpointing": "blocks"},
    "Llama 3.1 8B, generating": {"model": "llama3_1_8b", "mode": "infer", "generate": 256},
    "Llama 3.1 8B, serving": {"model": "llama3_1_8b", "mode": "infer", "loop": "vllm", "context": 8192},
}
WARM_UP, ROUNDS = 2, 10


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
    main()
