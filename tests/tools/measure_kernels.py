"""Measure single operations on a real card: what the test double can't run or can't know. Prints a JSON object a line.

    python -m tests.tools.measure_kernels attention | recurrent | rates
    python -m tests.tools.measure_kernels convolutions SHAPES.jsonl

`forward` and `backward` list the bytes that a call requests, in order, with a free as a negative number.
"""

import json
import sys
import time
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import nn
from torch.nn.attention import SDPBackend

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@contextmanager
def requests():
    sizes, signs = [], {"alloc": 1, "free_completed": -1}
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    yield sizes
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    sizes += [signs[each["action"]] * each["size"] for each in trace if each["action"] in signs]


def both_passes(call, training):
    with requests() as forward, torch.set_grad_enabled(training):
        output = call()
    if not training:
        return {"forward": forward}
    gradient = torch.zeros_like(output)
    with requests() as backward:
        output.backward(gradient)
    return {"forward": forward, "backward": backward}


def attention():
    """Query, key and value are laid out tokens first, as projections leave them."""
    usual = {"batch": 4, "heads": 12, "kv_heads": 12, "tokens": 1000, "keys": 1000, "width": 64, "value_width": None}
    usual |= {"mask": None, "causal": False, "dropout": 0.0}
    changes = [{}, {"causal": True}, {"dropout": 0.1}, {"tokens": 197, "keys": 197}, {"keys": 77}, {"batch": 1}]
    changes += [{"tokens": 1}, {"tokens": 1, "keys": 1}, {"tokens": 1, "keys": 8192, "kv_heads": 4}]
    changes += [{"tokens": 4096, "keys": 4096, "width": 128}, {"width": 192, "value_width": 128}]
    changes += [{"tokens": 49, "keys": 49, "width": 32, "batch": 512}, {"tokens": 100, "causal": True}]
    changes += [{"width": width} for width in (26, 32, 40, 80, 100, 128, 160, 256, 512)]
    changes += [{"kv_heads": 4} | more for more in ({}, {"causal": True}, {"mask": "bool"}, {"width": 128})]
    changes += [{"mask": mask} | more for mask in ("bool", "float", "learnt") for more in ({}, {"keys": 197})]
    changes += [{"mask": "bool", "width": width} for width in (100, 256)]
    for change, precision, training in product(changes, DTYPES, (False, True)):
        case = usual | change | {"precision": precision, "training": training}
        yield case, partial(_attention, **case)


def _attention(batch, heads, kv_heads, tokens, keys, width, value_width, mask, causal, dropout, precision, training):
    make = partial(torch.zeros, dtype=DTYPES[precision], device="cuda")
    shapes = (tokens, heads, width), (keys, kv_heads, width), (keys, kv_heads, value_width or width)
    tensors = [make(batch, *shape).transpose(1, 2).requires_grad_(training) for shape in shapes]
    if mask == "learnt":
        mask = make(1, heads, tokens, keys, requires_grad=training)
    elif mask:
        mask = make(batch, 1, tokens, keys).to(torch.bool if mask == "bool" else DTYPES[precision])
    options = {"attn_mask": mask, "dropout_p": dropout, "is_causal": causal, "enable_gqa": kv_heads != heads}
    kernel = SDPBackend(torch._fused_sdp_choice(*tensors, **options)).name.lower()
    call = partial(nn.functional.scaled_dot_product_attention, *tensors, **options)
    return {"kernel": kernel} | both_passes(call, training)


def recurrent():
    names = "steps", "batch", "inputs", "hidden", "layers", "directions"
    sizes = [(100, 64, 256, 512, 1, 1), (200, 64, 256, 512, 1, 1), (100, 256, 256, 512, 1, 1), (35, 20, 650, 650, 2, 1)]
    sizes += [
        (100, 64, 1024, 512, 1, 1),
        (100, 64, 256, 1024, 1, 1),
        (100, 64, 256, 512, 1, 2),
        (1000, 8, 80, 128, 1, 1),
    ]
    sizes += [(100, 64, 256, 512, 3, 1), (400, 32, 80, 320, 4, 2), (30, 2048, 16, 64, 2, 1), (500, 128, 300, 256, 2, 2)]
    for kind, size, precision, training in product(("LSTM", "GRU", "RNN"), sizes, ("fp32", "fp16"), (False, True)):
        case = {"kind": kind, **dict(zip(names, size, strict=True)), "precision": precision, "training": training}
        yield case, partial(_recurrent, **case)


def _recurrent(kind, steps, batch, inputs, hidden, layers, directions, precision, training):
    options = {"dtype": DTYPES[precision], "device": "cuda"}
    module = getattr(nn, kind)(inputs, hidden, layers, bidirectional=directions == 2, **options).train(training)
    x = torch.zeros(steps, batch, inputs, requires_grad=training, **options)
    return both_passes(lambda: module(x)[0], training)


def convolutions(shapes):
    for line, precision, last in product(Path(shapes).read_text().splitlines(), ("fp32", "bf16"), (False, True)):
        given = json.loads(line)
        case = {name: given[name] for name in ("input", "weight", "output", "groups", "strides", "dilations")}
        if len(case["input"]) > 3 or not last:
            case |= {"precision": precision, "channels_last": last}
            yield case, partial(_convolution, **case)


def _convolution(input, weight, output, groups, strides, dilations, precision, channels_last):
    """The workspace of each direction: what the call takes and gives back."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}[len(input)] if channels_last else None
    make = partial(torch.empty, dtype=DTYPES[precision], device="cuda", memory_format=layout)
    x, w, gradient = map(make, (input, weight, output))
    spans = zip(input[2:], weight[2:], output[2:], strides, dilations, strict=True)
    padding = [max(0, (o - 1) * s + d * (k - 1) + 2 - i) // 2 for i, k, o, s, d in spans]
    geometry = strides, padding, dilations, False, [0] * len(strides), groups
    backward = partial(torch.ops.aten.convolution_backward, gradient, x, w, None, *geometry)
    calls = {
        "forward": partial(torch.convolution, x, w, None, *geometry),
        "input-gradient": partial(backward, [True, False, False]),
        "weight-gradient": partial(backward, [False, True, False]),
    }
    found = {"backend": torch._C._select_conv_backend(x, w, None, *geometry).name}
    for direction, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        _held = call()
        statistics = torch.cuda.memory_stats()
        found[direction] = statistics["requested_bytes.all.peak"] - statistics["requested_bytes.all.current"]
        del _held
    torch.cuda.empty_cache()
    return found | {"retries": statistics["num_ooms"]}


def rates():
    """Seconds for one call, among many that follow each other."""
    products = [(n, n, n) for n in (128, 256, 512, 1024, 2048, 4096, 8192)]
    products += [(m, k, n) for m in (1, 16, 128, 4096, 32768) for k, n in ((768, 768), (768, 3072), (4096, 14336))]
    for (m, k, n), precision in product(products, ("fp32", "tf32", "fp16", "bf16")):
        yield {"kernel": "matmul", "shape": [m, k, n], "precision": precision}, partial(_matmul, m, k, n, precision)
    layers = [(3, 64, 224, 7, 1), (64, 64, 56, 3, 1), (64, 256, 56, 1, 1), (256, 256, 14, 3, 1), (512, 512, 28, 3, 1)]
    layers += [(1024, 256, 14, 1, 1), (144, 144, 56, 3, 144), (384, 384, 14, 7, 384)]
    for layer, batch, precision, last in product(layers, (8, 128), ("fp32", "fp16"), (False, True)):
        case = dict(zip(("inputs", "outputs", "side", "size", "groups"), layer, strict=True))
        case |= {"batch": batch, "precision": precision, "channels_last": last}
        yield {"kernel": "convolution"} | case, partial(_timed_convolution, **case)
    for name, power, precision in product(STREAMING, (14, 20, 23, 26, 28), ("fp32", "bf16")):
        yield (
            {"kernel": name, "elements": 2**power, "precision": precision},
            partial(_streaming, name, power, precision),
        )
    yield {"kernel": "empty"}, lambda: _seconds(partial(torch.cuda._sleep, 0))


STREAMING = {
    "copy": torch.clone,
    "add": lambda x: torch.add(*x.chunk(2)),
    "gelu": nn.functional.gelu,
    "sum": torch.sum,
    "softmax": lambda x: x.view(-1, 1024).softmax(-1),
    "layer_norm": lambda x: nn.functional.layer_norm(x.view(-1, 1024), (1024,)),
    "batch_norm": lambda x: nn.functional.batch_norm(x.view(-1, 64, 8, 8), None, None, training=True),
    "transpose": lambda x: x.view(-1, 1024).t().contiguous(),
}


def _streaming(name, power, precision):
    return _seconds(partial(STREAMING[name], torch.randn(2**power, dtype=DTYPES[precision], device="cuda")))


def _matmul(m, k, n, precision):
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    make = partial(torch.randn, dtype=DTYPES.get(precision, torch.float32), device="cuda")
    return _seconds(partial(nn.functional.linear, make(m, k), make(n, k)))


def _timed_convolution(inputs, outputs, side, size, groups, batch, precision, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shapes = (batch, inputs, side, side), (outputs, inputs // groups, size, size)
    x, weight = (
        torch.randn(shape, dtype=DTYPES[precision], device="cuda").to(memory_format=layout) for shape in shapes
    )
    return _seconds(partial(nn.functional.conv2d, x, weight, padding=size // 2, groups=groups))


def _seconds(call):
    def mean(count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    call()
    count = max(2, min(200, int(0.015 / mean(1))))
    return {"seconds": float(f"{min(mean(count), mean(count)):.4g}")}


def main():
    suite = {each.__name__: each for each in (attention, recurrent, convolutions, rates)}[sys.argv[1]]
    warm = torch.ones(8, 8, device="cuda", requires_grad=True)
    nn.functional.linear(warm, warm, warm[0]).sum().backward()  # cuBLAS takes its workspaces now, not in a case
    for case, measure in suite(*sys.argv[2:]):
        try:
            print(json.dumps(case | measure(), separators=(",", ":")), flush=True)
        except RuntimeError as error:
            print(f"not measured: {case}: {error!r:.300}", file=sys.stderr)


if __name__ == "__main__":
    main()
