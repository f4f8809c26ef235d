import json
import re
import textwrap
from typing import get_args

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from calc import Scenario
from calc.advice import explain
from calc.advice.diagnosis.failure import Cause
from calc.core.units import GIB
from tests.advice import messages
from tests.advice.messages import EXPECTED
from tests.advice.wordings import WORDINGS


def chopped(text, width):
    return [line[start : start + width] for line in text.splitlines() for start in range(0, len(line), width)]


def prefixed(prefix):
    return lambda text: "\n".join(prefix + line for line in textwrap.wrap(text, 60))


MANGLINGS = {
    "wrapped at words": lambda text: textwrap.fill(text, 47),
    "wrapped anywhere": lambda text: "\n".join(chopped(text, 37)),
    "crlf": lambda text: "\r\n".join(chopped(text, 80)) + "\r\n",
    "rank": prefixed("[rank3]: "),
    "slurm": prefixed("12: [rank12]: "),
    "ray": prefixed("\x1b[36m(RayTrainWorker pid=4242, ip=10.0.0.7)\x1b[0m "),
    "compose": prefixed("trainer-1  | "),
    "timestamps": prefixed("2026-03-04T10:11:12.123456Z "),
    "quoted": prefixed("> "),
    "framed": lambda text: "\n".join(f"│ {line:60} │" for line in textwrap.wrap(text, 60)),
    "colours": lambda text: re.sub(r"[\d.]+", "\x1b[1;36m\\g<0>\x1b[0m", text),
    "colours in json": lambda text: json.dumps({"error": re.sub(r"[\d.]+", "\x1b[31m\\g<0>\x1b[0m", text)}),
    "escaped quotes": lambda text: repr(f'"{textwrap.fill(text, 50)}"'),
    "notebook": lambda text: json.dumps({"text": textwrap.fill(text, 50).splitlines(keepends=True)}, indent=1),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: "\r\n".join(chopped(text, 119)).encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16, big-endian": lambda text: f"\ufeff│ {text}".encode("utf-16-be"),
    "utf-16, cut short": lambda text: f"{text}\n".encode("utf-16")[:-1],
    "utf-32": lambda text: text.encode("utf-32"),
    "truncated while open": lambda text: bytes(4097) + text.encode(),
    "latin-1 log": lambda text: f"époque 3\n{text}".encode("latin-1"),
    "in a log": lambda text: f"Epoch 2: loss 0.31\n{text}\n 45%|####  | 9/20\n2026-03-04 10:11:12 exitcode: 1\n",
}


@pytest.mark.parametrize("message", EXPECTED, ids=range(len(EXPECTED)))
def test_each_format_gives_its_cause_and_figures(message):
    cause, figures = EXPECTED[message]
    diagnosis = explain(message)
    assert diagnosis.cause == cause
    assert {name: diagnosis.figures.get(name) for name in figures} == figures


@pytest.mark.parametrize("mangling", MANGLINGS)
def test_pasting_changes_nothing(mangling):
    for message in EXPECTED:
        assert explain(MANGLINGS[mangling](message)) == explain(message)
    for text, _, cause, requested in WORDINGS:
        diagnosis = explain(MANGLINGS[mangling](text))
        assert (diagnosis.cause, diagnosis.figures.get("requested")) == (cause, requested), text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Process finished with exit code 137 (interrupted by signal 9: SIGKILL)", "host memory"),
        ("exit code 137", "host memory"),
        ("app exited with code 137", "host memory"),
        ("Epoch 1/10\nKilled\n", "host memory"),
        ("zsh: killed     python train.py", "host memory"),
        ("failed (exitcode: -9) local_rank: 0", "host memory"),
        ("MemoryError", "host memory"),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 143. GiB for an array", "host memory"),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 1024 bytes.", "host memory"),
        (messages.TENSORFLOW.replace("GPU:0", "CPU:0").replace("GPU_0_bfc", "cpu"), "host memory"),
        (messages.TENSORFLOW_WARNING + "\nKilled", "host memory"),
        (messages.TENSORFLOW_WARNING + "\n" + messages.TENSORFLOW, "gpu memory"),
        ("ResourceExhaustedError: runs/ckpt-7_temp/part-00000.data; No space left on device [Op:SaveV2]", "disk"),
        ("RuntimeError: CUDA error: out of memory", "gpu memory"),
        ("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "gpu memory"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "gpu memory"),
        (messages.CURRENT + "\nworker was Killed", "too large"),
        (messages.EARLY.replace("392.00 MiB", "91.00 GiB"), "too large"),
        (messages.EARLY.replace("9.61 GiB", "1.20 GiB"), "another process"),
        (messages.EARLY.replace("9.61 GiB", "1.20 GiB").replace("211.50 MiB", "8.90 GiB"), "driver"),
        (messages.CURRENT.replace("77.90 GiB", "1.90 GiB"), "another library"),
        (messages.CURRENT.replace("78.83 GiB", "17179869184.00 GiB"), "too large"),
        (messages.SHARED.replace("Process 41877 has 17.20 GiB memory in use.", ""), "another process"),
        ("", "unknown"),
        ("Training finished after 137 steps; loss 0.137", "unknown"),
    ],
)
def test_causes_are_told_apart(text, cause):
    assert explain(text).cause == cause


def test_a_process_that_is_listed_by_id_in_a_container_is_not_blamed_for_itself():
    own = messages.CURRENT.replace("Including non-PyTorch memory, this process", "Process 90210")
    diagnosis = explain(own)
    assert diagnosis.cause == "too large"
    assert any(note.guess and "container" in note.text for note in diagnosis.notes)


def test_figures_of_two_ranks_are_not_mixed():
    assert explain(f"{messages.EARLY}\n{messages.SHARED}\n{messages.CURRENT[:74]}") == explain(messages.SHARED)


def test_onnxruntime_names_the_node():
    assert "Conv /neck/up.2/Conv" in explain(messages.ONNXRUNTIME).notes[0].text


def test_bert_cannot_account_for_80_gigabytes(bert):
    job = Scenario(mode="train", batch=8, sequence=128)
    diagnosis = explain(messages.CURRENT, bert, job)
    assert diagnosis.accounted_for is False
    assert "can't account" in diagnosis.notes[0].text
    assert any("loss.item()" in line for line in diagnosis.advice)
    assert explain(messages.CURRENT, bert, Scenario(mode="train", batch=512, sequence=512)).accounted_for is True


def test_a_failure_on_the_host_is_not_held_against_the_model(bert):
    diagnosis = explain(messages.HOST, bert)
    assert diagnosis.accounted_for is None
    assert diagnosis.figures["requested"] > 64 * GIB


def test_the_other_models_in_the_process_are_no_leak(resnet, bert):
    beside = [(bert, Scenario(mode="train", batch=32, sequence=512))]
    alone = explain(messages.EARLY, resnet, Scenario(gpu="t4"))
    together = explain(messages.EARLY, resnet, Scenario(gpu="t4"), beside)
    assert (alone.accounted_for, together.accounted_for) == (False, True)
    assert bert.name in together.notes[0].text
    assert not any("loss.item()" in line for line in together.advice)


def test_the_batch_that_would_need_so_much_is_not_limited_by_the_scenarios_card(resnet):
    small, large = (explain(messages.CURRENT, resnet, Scenario(gpu=gpu)).notes[1] for gpu in ("t4", "b200"))
    assert small == large
    assert "It would take a batch" in small.text


def test_a_servers_cache_is_no_leak(resnet):
    assert explain(f'File "/opt/vllm/v1/worker/gpu_worker.py"\n{messages.CURRENT}', resnet).accounted_for is None


@pytest.mark.parametrize("filler", ["\\", "1", " ", "[a]", "tried to allocate "])
def test_a_message_is_found_beside_a_long_run_of_anything(filler):
    assert explain(f"{filler * 100}\n{messages.SHARED}\n{filler * 50_000}") == explain(messages.SHARED)


WORDS = sorted({word for message in EXPECTED for word in message.split(" ")})
NUMBERS = st.sampled_from(["0", "0.00", "1", "9" * 20, "9" * 5000, "1.2.3", "-1", "nan", "\u0663", ""])
RENUMBERED = st.tuples(
    st.sampled_from([*EXPECTED, *(text for text, *_ in WORDINGS)]),
    st.lists(st.none() | NUMBERS, min_size=20, max_size=20),
).map(lambda drawn: re.sub(r"\d[\d.]*", lambda old: (drawn[1] and drawn[1].pop()) or old[0], drawn[0]))


@seed(6)
@settings(max_examples=300, deadline=None, database=None)
@given(st.text() | st.binary() | st.lists(st.sampled_from(WORDS) | NUMBERS, max_size=60).map(" ".join) | RENUMBERED)
def test_any_text_gets_an_answer(pasted):
    diagnosis = explain(pasted)
    assert diagnosis.cause in get_args(Cause)
    assert diagnosis.headline
    assert all(size >= 0 for size in diagnosis.figures.values())
