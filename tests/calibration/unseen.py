"""Architectures that are not reference models, measured by a script that shares nothing with `calibrate`."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

# The graphs of the same names are in the gallery.
MODELS = ("resnet50", "vgg16", "inception_v3", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "densenet121")
CASES = [
    (model, mode, precision)
    for at, model in enumerate(MODELS)
    for mode, precision in zip(("train", "infer"), ("fp32", "amp-fp16")[:: (-1) ** at], strict=True)
]
BATCH, SIDE = 32, 224


def process_bytes(model, mode, precision):
    import pynvml
    import torch

    network = model.to_empty(device="cuda").train(mode == "train")
    images = torch.zeros(BATCH, 3, SIDE, SIDE, device="cuda")
    optimizer = torch.optim.AdamW(network.parameters())

    def step():
        with torch.set_grad_enabled(mode == "train"), torch.autocast("cuda", enabled=precision != "fp32"):
            output = network(images)
            if mode == "infer":
                return
            loss = torch.nn.functional.cross_entropy(output, torch.zeros(BATCH, dtype=torch.long, device="cuda"))
        loss.backward()

    for _ in range(3):
        optimizer.zero_grad()
        step()
        optimizer.step()
    pynvml.nvmlInit()
    holders = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return next(holder.usedGpuMemory for holder in holders if holder.pid == os.getpid())


def measure_unseen():
    import torch
    import torchvision

    options = {"inception_v3": {"aux_logits": False, "init_weights": False}}
    with torch.device("meta"):
        models = {name: torchvision.models.get_model(name, **options.get(name, {})) for name in MODELS}
    measured = {}
    for name, *job in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            measured[name, *job] = fresh.submit(process_bytes, models[name], *job).result()
    return measured
