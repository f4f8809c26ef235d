"""Architectures that are not reference models, measured by a script that shares nothing with `calibrate`."""

import calc
from tests.allocators.real import held_bytes

# The graphs of the same names are in the gallery.
MODELS = ("resnet50", "vgg16", "inception_v3", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "densenet121")
SIDE = 224
CASES = [
    (name, calc.Scenario(mode=mode, precision=precision, batch=32, image=SIDE))
    for at, name in enumerate(MODELS)
    for mode, precision in zip(("train", "infer"), ("fp32", "amp-fp16")[:: (-1) ** at], strict=True)
]


def measure_unseen():
    """What the whole process holds, for each case."""
    import torch
    import torchvision

    from tests.pytorch_sim.real import carry_out, in_fresh_process

    def process_bytes(model, job):
        assert carry_out(model.to_empty(device="cuda"), [torch.empty(1, 3, SIDE, SIDE)], job)
        return held_bytes()

    options = {"inception_v3": {"aux_logits": False, "init_weights": False}}
    with torch.device("meta"):
        models = {name: torchvision.models.get_model(name, **options.get(name, {})) for name in MODELS}
    return {(name, job): in_fresh_process(process_bytes, models[name], job) for name, job in CASES}
