"""A stand-in for the Hub on this machine."""

import json
import re
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

from tests.language_models.checkpoints import packed_mlps, safetensors
from tests.language_models.configs import LLAMA

AWQ = LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
ADAPTER = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"], "base_model_name_or_path": "acme/tiny-llama"}
FILES = {  # by repository and revision
    ("acme/tiny-llama", "main"): {"config.json": LLAMA},
    ("acme/tiny-llama", "deep"): {"config.json": LLAMA | {"num_hidden_layers": 4}},
    ("acme/unheard-of", "main"): {"config.json": {"model_type": "unheard_of"}},
    ("acme/empty", "main"): {},
    ("acme/adapter", "main"): {"adapter_config.json": ADAPTER},
    ("acme/prying", "main"): {"adapter_config.json": ADAPTER | {"base_model_name_or_path": "."}},
    ("acme/awq", "main"): {
        "config.json": AWQ,
        "model.safetensors.index.json": {"weight_map": {"a": "0.safetensors", "b": "1.safetensors"}},
        **{f"{layer}.safetensors": safetensors(packed_mlps(layer)) for layer in range(2)},
    },
}
SIZES = {}  # by file, as a listing gives them
IGNORES_RANGES = "acme/whole-GGUF"
GATED, HANGING = "meta-llama/Llama-3.1-8B", "acme/hanging"


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append((self.path, self.headers["Range"]))
        if (tree := re.match("/api/models/(.+)/tree/main", self.path)) and (tree[1], "main") in FILES:
            return self.listing(FILES[tree[1], "main"])
        match = re.fullmatch("/(.+)/resolve/(.+?)/(.+)", self.path)
        repo, revision, name = match.groups() if match else ("", "", "")
        if repo == HANGING:
            self.server.closing.wait()
        content = FILES.get((repo, revision), {}).get(name)
        code = (
            "EntryNotFound"
            if (repo, revision) in FILES
            else "RevisionNotFound"
            if (repo, "main") in FILES
            else "RepoNotFound"
        )
        status, code = (401, "GatedRepo") if repo == GATED else (200, None) if content else (404, code)
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        if status == 200 and repo != IGNORES_RANGES and (span := self.headers["Range"]):
            first, last = map(int, re.findall(r"\d+", span))
            status, body = 206 if first < len(body) else 416, body[first : last + 1]
        self.send_response(status)
        commit = sha1(revision.encode()).hexdigest()
        headers = {"ETag": f'"{sha1(body).hexdigest()}"', "X-Repo-Commit": commit, "Content-Length": len(body)}
        for header, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def listing(self, files):
        rows = [{"type": "file", "path": name, "oid": "0", "size": SIZES.get(name, 1)} for name in files]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(rows).encode())))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(cache):
    """The variables that point huggingface_hub at it, and the paths and ranges that it has been asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked, server.closing = [], Event()
        server.handle_error = lambda *_: None  # a client that gave up
        Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(cache)}
        yield variables | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}, server.asked
        server.closing.set()
        server.shutdown()
