"""The page without a browser."""

import re
from pathlib import Path

from streamlit.testing.v1 import AppTest

import calc
from calc import advice, graph
from calc.core.bundled import DATA
from calc.ui.faults import FAULT

APP = Path(__file__).resolve().parents[2] / "calc" / "app.py"
RECORDING = APP.parents[1] / "tests" / "recordings" / "recording-v1.vramplan"
TINY = {"model": "widths", "widths": "512, 2048, 2048, 10"}  # for tests in which any model will do
_WITH_TEXT = ("markdown", "caption", "subheader", "text", "code", "success", "warning", "error", "info")


def reference(name):
    return (DATA / "reference" / f"{name}.onnx").read_bytes()


def expected(model, **settings):
    """The library's verdict, from the page's own starting point."""
    model = graph.example(model) if isinstance(model, str) else model
    scenario = calc.Scenario(**{"mode": "train", "batch": 64, "gpu": "t4"} | settings)
    return advice.verdict_sentence(calc.estimate(model, scenario))


def as_read(markdown):
    return re.sub(r"\\(.)|`+ (\S+) `+", lambda found: found[1] or found[2], markdown)


class Page:
    """Every step checks that nothing has crashed."""

    def __init__(self, **settings):
        self.app = AppTest.from_file(APP, default_timeout=300)
        self.app.query_params.update({name: str(value) for name, value in settings.items()})
        self.run()

    def run(self):
        self.app.run()
        assert not self.app.exception
        assert FAULT not in self.text, self.url
        return self

    def set(self, key, value):
        self.app.get_by_key(key).set_value(value)
        return self.run()

    def click(self, label):
        next(button for button in self.app.button if button.label == label).click()
        return self.run()

    def view(self, name):
        self.app.query_params["view"] = name
        return self.run()

    def upload(self, name, content):
        return self.set(self.app.file_uploader[0].key, (name, content, "application/octet-stream"))

    def has(self, key):
        try:
            self.app.get_by_key(key)
        except KeyError:
            return False
        return True

    @property
    def url(self):
        return {name: text if isinstance(text, str) else text[-1] for name, text in self.app.query_params.items()}

    @property
    def verdict(self):
        alerts = [
            as_read(each.value) for kind in ("success", "warning", "error", "info") for each in self.app.get(kind)
        ]
        return next((text for text in alerts if text.startswith("It ")), None)

    @property
    def errors(self):
        return [text for each in self.app.error if (text := as_read(each.value)) != self.verdict]

    @property
    def text(self):
        return "\n".join(as_read(each.value) for kind in _WITH_TEXT for each in self.app.get(kind))

    @property
    def figures(self):
        return {metric.label: metric.value for metric in self.app.metric}

    @property
    def tables(self):
        return [table.value for table in self.app.dataframe]

    @property
    def command(self):
        return next(code.value for code in self.app.code if code.value.startswith("vramplan "))
