"""Carry out a Scenario in real PyTorch. This is the definition of the job that is simulated.

It needs a card, real or pretend, and a process that has not used CUDA yet.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import sigmoid_focal_loss

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "sgd-momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamw-fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
}


class Measured(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    events: list  # (bytes, negative for a free; where in the code; stream), if asked for


def in_fresh_process(function, *arguments):
    """Forked, so that torch is imported once, and neither the function nor a model needs to be pickled."""
    global _pending
    _pending = function, arguments
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_call_pending).result()


def _call_pending():
    function, arguments = _pending
    return function(*arguments)


def carry_out(model, examples, scenario, blocks=(), record=False):
    """The peaks on the first GPU over three steps; None if it runs out of memory.

    `examples` are inputs on the host or the meta device, of the sizes wanted; their batch is set from the scenario.
    `blocks` are the modules to checkpoint or shard.
    """
    if scenario.allocator == "pytorch-expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if record:
        torch.cuda.memory._record_memory_history(stacks="python")
    try:
        _run(model, examples, scenario, blocks)
    except torch.OutOfMemoryError:
        return None
    events = _history() if record else []
    return Measured(torch.cuda.max_memory_allocated(0), torch.cuda.max_memory_reserved(0), events)


def _run(model, examples, scenario, blocks):
    dtype = DTYPES.get(scenario.precision, torch.float32)
    half = DTYPES[scenario.precision[4:]] if (scenario.precision or "").startswith("amp-") else None
    autocast = torch.autocast("cuda", half, enabled=bool(half))
    model = model.to(dtype).cuda().train(scenario.training)
    if scenario.channels_last:
        model = model.to(memory_format=torch.channels_last)
    for block in blocks if scenario.checkpointing else ():
        block.forward = _checkpointed(block.forward)
    model = _distribute(model, scenario, blocks) if scenario.strategy else model
    replicas = scenario.gpus if scenario.strategy == "data-parallel" else 1

    def batch_of(size):
        return [
            torch.empty(
                (size * replicas, *x.shape[1:]),
                dtype=dtype if x.is_floating_point() else x.dtype,
                device="cuda",
                memory_format=torch.channels_last if scenario.channels_last else torch.contiguous_format,
            ).fill_(1)
            for x in examples
        ]

    def micro_step():
        with autocast:
            output = model(*inputs)
            loss = loss_of(output, scenario.loss)
        loss.backward()

    inputs = batch_of(scenario.batch)
    if not scenario.training:
        for _ in range(3):
            with torch.set_grad_enabled(scenario.forget_no_grad), autocast:
                model(*inputs)
        return
    optimizer = _optimizer([each for each in model.parameters() if each.requires_grad], scenario)
    average = torch.optim.swa_utils.get_ema_multi_avg_fn()
    ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average) if scenario.ema else None
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(scenario.accumulate):
            micro_step()
        optimizer.step()
        if ema:
            ema.update_parameters(model)
        if scenario.validation_batch:
            with torch.no_grad(), autocast:
                model.eval()(*batch_of(scenario.validation_batch))
            model.train()


def _checkpointed(forward):
    return lambda *arguments, **keywords: checkpoint(forward, *arguments, use_reentrant=False, **keywords)


def loss_of(output, kind):
    if kind == "none":
        return output.sum()
    if kind == "mse":
        return nn.functional.mse_loss(output, torch.zeros(output.shape, dtype=output.dtype, device=output.device))
    if kind == "binary-cross-entropy":
        return nn.functional.binary_cross_entropy_with_logits(output, torch.zeros_like(output))
    if kind == "focal":
        return sigmoid_focal_loss(output, torch.zeros_like(output), reduction="sum")
    if kind == "dice-cross-entropy":
        labels = torch.zeros_like(output[:, :1], dtype=torch.float32)
        return _dice(output, labels) + nn.functional.cross_entropy(output, labels.squeeze(1).long())
    if output.ndim == 3:  # per token: upcast, as transformers does
        output = output.float().flatten(0, 1)
    target = torch.zeros(output.shape[:1] + output.shape[2:], dtype=torch.long, device=output.device)
    return nn.functional.cross_entropy(output, target)


def _dice(logits, labels):
    """With the steps that MONAI takes."""
    probabilities, axes = logits.softmax(1), list(range(2, logits.ndim))
    one_hot = torch.zeros(logits.shape, device=logits.device).scatter_(1, labels.long(), 1)
    overlap = (probabilities * one_hot).sum(axes)
    return (1 - 2 * overlap / (probabilities.sum(axes) + one_hot.sum(axes))).mean()


def _optimizer(parameters, scenario):
    build = OPTIMIZERS[scenario.optimizer or "adamw"]
    if scenario.strategy != "zero1":
        return build(parameters)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, build)


def _distribute(model, scenario, blocks):
    if scenario.strategy == "data-parallel":
        return nn.DataParallel(model)
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=scenario.gpus, store=FakeStore())
    if scenario.strategy in ("fsdp", "zero2"):
        from torch.distributed.fsdp import fully_shard

        for module in (*blocks, model):
            fully_shard(module, reshard_after_forward=False if scenario.strategy == "zero2" else None)
        return model
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    model = nn.parallel.DistributedDataParallel(model, device_ids=[0], init_sync=False)
    model.register_comm_hook(None, noop_hook)
    return model


def _history():
    signs = {"alloc": 1, "free_completed": -1}
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    return [
        (signs[each["action"]] * each["size"], _place(each), each["stream"])
        for each in trace
        if each["action"] in signs
    ]


def _place(entry):
    frames = [frame for frame in entry["frames"] if frame["name"] not in ("_call_impl", "_wrapped_call_impl")]
    return " < ".join(f"{frame['filename'].rpartition('/')[2]}:{frame['line']}" for frame in frames[:2])
