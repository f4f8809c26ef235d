"""A stand-in for the Hub on this machine."""

import json
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from tests.language_models.configs import LLAMA

CONFIGS = {"acme/tiny-llama": LLAMA, "acme/mamba": {"model_type": "mamba"}}
REFUSALS = {"meta-llama/Llama-3.1-8B": (401, "GatedRepo"), "acme/adapter": (404, "EntryNotFound")}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        model = self.path.removeprefix("/").removesuffix("/resolve/main/config.json")
        status, code = (200, None) if model in CONFIGS else REFUSALS.get(model, (404, "RepoNotFound"))
        body = json.dumps(CONFIGS.get(model, {})).encode()
        self.send_response(status)
        headers = {"ETag": f'"{sha1(body).hexdigest()}"', "X-Repo-Commit": "1" * 40, "Content-Length": len(body)}
        for name, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(cache):
    """The variables that point huggingface_hub at it, and the paths that it has been asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked = []
        Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(cache)}
        yield variables | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}, server.asked
        server.shutdown()
