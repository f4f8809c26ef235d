"""Pictures of the page.

python -m tests.tools.screenshots                    writes docs/page.png
python -m tests.tools.screenshots FOLDER [SCENE...]  every view, light and dark, wide and narrow
"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

from tests.advice.messages import CURRENT
from tests.page import browser

ROOT = Path(__file__).resolve().parents[2]
TOO_LARGE = {"batch": 192}
SCENES = {
    "overview": TOO_LARGE,
    "layers": {"view": "layers"},
    "remedies": {"view": "remedies", **TOO_LARGE},
    "map": {"view": "map"},
    "fits": {"view": "fits", "gpu": "rtx-4090"},
    "fine-tune": {"model": "llama3_1_8b", "gpu": "rtx-4090", "lora": 16, "quantize": "int4-double", "sequence": 2048},
    "full": {"model": "llama3_1_8b", "gpu": "rtx-4090"},
    "serve": {"model": "llama3_1_8b", "gpu": "rtx-4090", "mode": "infer", "loop": "vllm", "context": 8192},
    "throughput": {"view": "scaling", "speed": "on"},
    "scaling": {"view": "scaling"},
    "cards": {"view": "cards"},
    "compare": {"view": "compare", "pinned": "batch=192", "precision": "amp-fp16", **TOO_LARGE},
    "error": {"view": "diagnose", "model": "bert_base", "gpu": "a100-80gb"},
    "figures": {"view": "diagnose", "tool": "figures", "allocated": "1.9 GB", "reserved": "2.5 GB", "enough": "4 GB"},
    "readings": {
        "view": "diagnose", "tool": "readings", "target": "2160x3840", "size1": "270x480", "peak1": "4.5 GB",
        "before1": "1.3 GB", "size2": "540x960", "peak2": "7.8 GB", "before2": "1.8 GB",
    },
    "dataset": {"view": "diagnose", "tool": "dataset", "model": "widths", "widths": "6400,100,1500", "samples": "3M"},
    "calibration": {"view": "calibration"},
}  # fmt: skip


def main(folder=None, *scenes):
    with tempfile.TemporaryDirectory() as home, browser.server(home) as address, browser.chromium() as chromium:
        if folder is None:
            page = chromium.new_page(viewport={"width": 1366, "height": 800}, device_scale_factor=1.5)
            browser.visit(page, address, **TOO_LARGE)
            page.screenshot(path=ROOT / "docs" / "page.png")
            return
        (Path(home) / "profiles").mkdir()
        shutil.copy(ROOT / "tests" / "devices" / "profile-v1.json", Path(home) / "profiles")
        page = chromium.new_page()
        for scene in scenes or SCENES:
            browser.visit(page, address, **SCENES[scene])
            if scene == "error":
                page.get_by_label("Paste the error").fill(CURRENT)
                page.get_by_role("button", name="Explain").click()
                page.get_by_text("What to do").wait_for()
            for theme, width in itertools.product(("light", "dark"), (1366, 800)):
                page.emulate_media(color_scheme=theme)
                page.set_viewport_size({"width": width, "height": 1100})
                page.wait_for_timeout(700)  # charts follow a new width after a pause
                browser.settle(page)
                page.screenshot(path=Path(folder) / f"{scene}-{theme}-{width}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
