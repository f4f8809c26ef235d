"""GGUF headers from files, the Hub's stand-in and an Ollama store."""

import json
import os
import random
import struct
import subprocess
import sys

import pytest

import calc
from calc import Error, Scenario
from calc.sources.gguf.header import read_header
from tests.gguf_files.files import header, tensors_of, write
from tests.language_models import hub
from tests.language_models.test_hub import vramplan

JOB = Scenario(context=4096, gpu="t4")
WEIGHTS = (256 * 1000 + 2 * 4 * 256 * 256) * 34 // 32


def parts(*sources, job=JOB):
    return calc.estimate_together([(calc.load(each), job) for each in sources]).parts


def split(folder):
    tensors = [*tensors_of().items()]
    general = {"split.count": 2, "split.tensors.count": len(tensors)}
    names = [f"tiny-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
    halves = zip(names, (tensors[:3], tensors[3:]), strict=True)
    return {name: write(folder / name, tensors=dict(half), general=general) for name, half in halves}


def test_only_the_header_is_read(tmp_path):
    content = write(path := tmp_path / "a.gguf", words=50_000)
    asked = []

    def read(offset, size):
        asked.append(offset + size)
        return content[offset : offset + size].ljust(size, b"\0")

    assert len(read_header(read, "It").tensors) == 7
    assert max(asked) < 4 * len(content)
    os.truncate(path, 40 << 30)
    assert parts(path) == parts(content)
    assert parts(path)["weights"] == WEIGHTS


def test_a_split_model_counts_whole(tmp_path):
    (first, content), (second, _) = split(tmp_path).items()
    assert parts(tmp_path / first)["weights"] == parts(tmp_path / second)["weights"] == WEIGHTS
    with pytest.raises(Error, match="one part of a split model"):
        calc.load(content)
    (tmp_path / second).unlink()
    with pytest.raises(Error, match=f"{second} is missing"):
        calc.load(tmp_path / first)


def test_a_projector_counts_when_named(tmp_path):
    model, tower = write(tmp_path / "a"), write(tmp_path / "b", "clip", {"v.blk.0.ffn_up.weight": (32, 100)})
    assert parts(model, tower)["weights"] == WEIGHTS + 3400
    with pytest.raises(Error, match="is a projector"):
        parts(tower)
    with pytest.raises(Error, match="holds one model"):
        parts(model, model)


def test_an_unknown_architecture_is_a_guess_or_refused_by_name(tmp_path):
    result = calc.estimate(calc.load(write(tmp_path / "a", "novel")), JOB)
    assert result.parts["weights"] == WEIGHTS
    assert any(note.guess and "'novel'" in note.text for note in result.notes)
    with pytest.raises(Error, match="architecture 'flux'"):
        calc.load(write(tmp_path / "b", "flux", {"img_in.weight": (32, 32)}))


def test_heads_and_windows_may_differ_by_block(tmp_path):
    keys = {"attention__head_count_kv": [1, 2], "attention__sliding_window_pattern": [True, False]}
    content = write(tmp_path / "a", "gemma4", attention__sliding_window=256, attention__key_length_swa=32, **keys)
    assert parts(content)["kv_cache"] == 2 * ((4 * 256 + 512) * (32 + 64) + 4096 * 2 * (64 + 64))


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        (struct.pack("<IQQ", 3, 1 << 60, 0), "tensors, and the limit"),
        (struct.pack("<IQQQ", 3, 0, 1, 1 << 60), "bytes for a name"),
        (struct.pack("<IQQQcIQ", 3, 0, 1, 1, b"k", 8, 1 << 40), "limit of 64 MiB"),
        (struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 1 << 40), "strings"),
        (struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 9, 1), "of type 9"),
        (struct.pack(">I", 3), "big-endian"),
    ],
)
def test_an_absurd_header_is_refused_without_reading_on(rest, complaint):
    with pytest.raises(Error, match=complaint):
        calc.load(b"GGUF" + rest)


@pytest.mark.parametrize("seed", range(4))
def test_a_cut_header_is_refused_and_a_damaged_one_never_crashes(seed, tmp_path):
    rng, content, answered = random.Random(seed), write(tmp_path / "a", words=5, expert_count=0), 0
    for _ in range(250):
        with pytest.raises(Error, match="cut short"):
            calc.load(content[: rng.randrange(4, len(content))])
        damaged = bytearray(content)
        for _ in range(rng.choice((1, 1, 4))):
            damaged[rng.randrange(4, len(content))] = rng.choice((0, 1, 127, 255, rng.randrange(256)))
        try:
            result = calc.estimate(calc.load(damaged), Scenario(gpu="t4"))
        except Error:
            continue
        answered += 1
        assert sum(result.parts.values()) == result.process_bytes
    assert 0 < answered < 250


def test_the_hub_is_asked_for_ranges_of_one_file(tmp_path, monkeypatch):
    large = write(tmp_path / "a", words=50_000) + bytes(8 << 20)
    files = {"tiny-Q4_K_M.gguf": large, "tiny-UD-Q8_K_XL.gguf": large[:1_000], "mmproj-F16.gguf": b"GGUF"}
    files |= {f"Q6_K/{name}": content for name, content in split(tmp_path).items()}
    for repo in "acme/tiny-GGUF", hub.IGNORES_RANGES:
        monkeypatch.setitem(hub.FILES, (repo, "main"), files)
    monkeypatch.setitem(hub.SIZES, "tiny-UD-Q8_K_XL.gguf", 20 << 30)
    with hub.stand_in(tmp_path / "cache") as (variables, asked):

        def run(name):
            return vramplan(variables, tmp_path, name, "--gpu", "t4", "--json")

        chosen, parted, unchosen = (json.loads(run(f"acme/tiny-GGUF{it}").stdout) for it in (":q4_k_m", ":Q6_K", ""))
        spans = [span for path, span in asked if path.endswith(".gguf")]
        whole = json.loads(run(f"https://huggingface.co/{hub.IGNORES_RANGES}/blob/main/tiny-Q4_K_M.gguf").stdout)
        assert "Choose from Q4_K_M, Q6_K" in run("acme/tiny-GGUF:Q5_K_M").stderr
        assert "cut short" in run("hf.co/acme/tiny-GGUF:Q8_K_XL").stderr
    assert {each["parts"]["weights"] for each in (chosen, parted, unchosen, whole)} == {WEIGHTS}
    assert 1 << 18 < max(int(span.partition("-")[2]) for span in spans) < 5 << 20
    verdicts = {each["label"]: each["verdict"] for each in unchosen["server"]["files"]}
    assert verdicts == {"Q4_K_M": "fits", "Q6_K": "fits", "UD-Q8_K_XL": "does not fit"}
    assert "These don't: UD-Q8_K_XL (20.0 GiB)" in unchosen["sentence"]


def test_an_ollama_name_is_found_in_its_store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    for folder in "blobs", "manifests/registry.ollama.ai/library/llama3.2":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "blobs/sha256-model").write_bytes(header("llama3_2_1b-Q8_0"))
    (tmp_path / "blobs/sha256-params").write_text('{"num_ctx": 2048}')
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{it}", "digest": f"sha256:{it}"} for it in ("model", "params")
    ]
    (tmp_path / folder / "latest").write_text(json.dumps({"layers": layers}))
    for name in "llama3.2", "llama3.2:latest":
        result = calc.estimate(calc.load(name), Scenario(gpu="t4"))
        assert (result.scenario.loop, result.server.context) == ("ollama", 2048)
    with pytest.raises(Error, match="not in this machine's Ollama store: run `ollama pull qwen3:8b`"):
        calc.load("qwen3:8b")


def test_other_commands_do_not_import_gguf():
    code = "import sys; from calc.cli import main; main(['estimate', '8,4']); assert 'gguf' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
