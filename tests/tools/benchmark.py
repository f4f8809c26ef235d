"""How quickly estimates come, as ratios within one run. Needs the `sweep` extra.

    python -m tests.tools.benchmark [PART...]

Times are of the processor, the best of several. `benchmark_graph` has the figures for opening files.
"""

import gc
import json
import os
import subprocess
import sys
import tracemalloc
from functools import partial
from itertools import count
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

import calc
from calc.devices.hardware import Hardware
from calc.graph import example, gallery
from data.scripts.derive_llamacpp_speed import header
from tests.tools.benchmark_graph import seconds, stacked, traced_peak
from tests.tools.zoo import ZOO
from tests.traces import trace_of

UNIT = "estimate resnet50 --mode train --gpu t4 --json"  # one estimate: the text also searches for the batch
# A small process of its own, since a child's peak memory starts at its parent's.
MEASURE = """import resource, subprocess, sys
status, used = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL), resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, used.ru_utime + used.ru_stime, used.ru_maxrss)"""
COMMANDS = (
    "plan {hybrid} --mode train --lora 16 --gpu a100-80gb",
    "plan qwen3_32b --mode train --gpus 8 --strategy fsdp --accumulate 4 --gpu a100-80gb",
    "plan {hybrid} --loop vllm --context 32K --gpu h100-sxm",
    "plan gemma3_27b --mode train --loop sft --lora 16 --image 896 --gpu h100-sxm",
    "plan {gguf} --context 32K --gpu rtx-4070",
    "fits --gpu rtx-4090",
    "sweep llama3_3_70b batch 1..100+1 --mode train --lora 16 --gpu h200",
)
QWEN3_5_27B = {
    "model_type": "qwen3_5", "dtype": "bfloat16", "tie_word_embeddings": False,
    "text_config": {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408,
    "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256,
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 48, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144, "vocab_size": 248320}, "vision_config": {"depth": 27, "hidden_size": 1152,
    "intermediate_size": 4304, "num_heads": 16, "num_position_embeddings": 2304, "out_hidden_size": 5120,
    "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3},
}  # fmt: skip
JOBS = {
    "resnet50": {"batch": 32},
    "bert_base": {"batch": 8, "sequence": 512},
    "smollm2_135m": {"batch": 8, "sequence": 512},
}


def training(**fields):
    return calc.Scenario(**{"mode": "train", "gpu": "a100-80gb"} | fields)


def mem_tracker_seconds(name, batch, sequence=None):
    """Two steps of the same job on fake tensors."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = ZOO[name].build().train()
        inputs = ZOO[name].examples(sequence and (sequence,), batch)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tracker = MemTracker()
        tracker.track_external(model, optimizer)

        def two_steps():
            with tracker:
                for _ in range(2):
                    logits = model(*inputs).flatten(0, -2)
                    torch.nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    tracker.reset_mod_stats()

        return seconds(two_steps, 1)


def at_new_batches(model, first, **fields):
    batches = count(first)
    return lambda: calc.estimate(model, training(**fields, batch=next(batches)))


def ten_new_batches(name, batch, **sizes):
    """Each one's time, on a model that has made one estimate."""
    model = example(name)
    calc.estimate(model, training(**sizes))
    estimate = at_new_batches(model, batch, **sizes)
    return [seconds(estimate, 1) for _ in range(10)]


def against_mem_tracker():
    for name, job in JOBS.items():
        times = min((ten_new_batches(name, **job) for _ in range(5)), key=sum)
        ours, theirs = mean(times), mem_tracker_seconds(name, **job)
        model, sizes = example(name), {field: size for field, size in job.items() if field != "batch"}
        calc.estimate(model, training(**sizes))
        search = seconds(lambda model=model, sizes=sizes: calc.largest_batch(model, training(**sizes)), 1)
        small, large = (at_new_batches(model, first, **sizes) for first in (1, 100_000))
        print(
            f"{name}: {ours * 1000:.1f} ms, "
            f"MemTracker {theirs:.1f} s: {theirs / ours:.0f} times faster. "
            f"Largest batch: {search / ours:.1f} estimates' time. Batch 100,000 against 1: "
            f"{seconds(large) / seconds(small):.2f} times the time, "
            f"{traced_peak(large) / traced_peak(small):.2f} the memory"
        )


def whole_command(line):
    """Its processor time and its peak memory, with bytecode cached as in an installed package."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    words = [sys.executable, "-c", MEASURE, sys.executable, "-m", "calc.cli", *line.split()]
    status, taken, kibibytes = subprocess.check_output(words, env=environment).split()
    assert int(status) in (0, 1), line
    return float(taken), int(kibibytes) * 1024


def commands():
    """Each in turns with the unit, the best of three."""
    with TemporaryDirectory() as folder:
        hybrid = Path(folder, "config.json")
        hybrid.write_text(json.dumps(QWEN3_5_27B))
        gguf = Path(folder, "moe.gguf")
        gguf.write_bytes(header("qwen3_30b_a3b-Q4_K_M"))
        for line in COMMANDS:
            runs = [(whole_command(UNIT)[0], *whole_command(line.format(hybrid=hybrid, gguf=gguf))) for _ in range(3)]
            unit, taken, memory = map(min, zip(*runs, strict=True))
            print(f"{line}: {taken:.1f} s, {taken / unit:.1f} units of {unit:.2f} s, {memory / 1e6:.0f} MB")


def language_models():
    """The same job on both, in turns."""
    for mode in ("infer", "train"):
        models = example("smollm2_135m"), example("llama3_3_70b")
        calls = [at_new_batches(model, 2, sequence=512, mode=mode) for model in models]
        small, large = map(min, zip(*([seconds(call, 1) for call in calls] for _ in range(8)), strict=True))
        memory = traced_peak(lambda mode=mode: at_new_batches(example("llama3_3_70b"), 2, sequence=512, mode=mode)())
        print(
            f"70B against 135M, {mode}: {large * 1000:.0f} ms, {large / small:.2f} of the time, {memory / 1e6:.0f} MB"
        )


def depth():
    """An estimate at a new batch, and what its trace holds, for 300 layers against 30."""
    config = json.loads(gallery()["Llama 3.2 1B"].read_bytes())
    models = [calc.load(json.dumps(config | {"num_hidden_layers": layers}).encode()) for layers in (30, 300)]
    calls = [at_new_batches(model, 2, sequence=512) for model in models]
    short, long = map(min, zip(*([seconds(call, 1) for call in calls] for _ in range(6)), strict=True))
    small, large = map(trace_bytes, models)
    print(f"Ten times the layers: {long / short:.1f} times the time, {large / small:.1f} times the trace's memory")


def trace_bytes(model):
    tracemalloc.start()
    _trace = trace_of(model, training(batch=1, sequence=512), Hardware())
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size


def capturing():
    """Each is timed after a first run, which imports much of torch."""
    module, images = ZOO["resnet50"].build(), ZOO["resnet50"].examples()
    ours = seconds(lambda: calc.capture(module, *images), 3)
    theirs = min(mem_tracker_seconds("resnet50", **JOBS["resnet50"]) for _ in range(3))
    print(f"Capturing resnet50: {ours:.2f} s, MemTracker {theirs:.2f} s: {ours / theirs:.2f} of its time")


def dry_run():
    """A ResNet-50 classifier's whole script, where the scored ones are beside the checkout."""
    script = Path(__file__).resolve().parents[3] / "shared/truth/scripts/classifier.py"
    if script.exists():
        ours = whole_command(f"run --gpu t4 -- {sys.executable} {script}")[0]
        theirs = mem_tracker_seconds("resnet50", **JOBS["resnet50"])
        print(f"Dry run of classifier.py: {ours:.1f} s, MemTracker {theirs:.1f} s: {ours / theirs:.1f} times its time")


def opened_and_estimated(content):
    return len(calc.estimate(calc.load(content), training(batch=2, loss="none")).activations)


def scaling():
    """The small graph runs ten times in a row, so that both timings are as long and meet the same disturbances."""
    shallow, deep = stacked(2), stacked(20)
    short = seconds(lambda: [opened_and_estimated(shallow) for _ in range(10)], 3) / 10
    long = seconds(lambda: opened_and_estimated(deep), 3)
    small, large = (traced_peak(partial(opened_and_estimated, content)) for content in (shallow, deep))
    print(
        f"Opening and estimating {opened_and_estimated(deep):,} layers against {opened_and_estimated(shallow):,}: "
        f"{long:.1f} s, {long / short:.1f} times the time and {large / small:.1f} times the memory"
    )


if __name__ == "__main__":
    parts = {
        each.__name__: each
        for each in (commands, against_mem_tracker, language_models, depth, capturing, dry_run, scaling)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
