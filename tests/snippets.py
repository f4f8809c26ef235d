"""Run one snippet of the manual. In a fresh interpreter, no earlier import can stand in for one that it lacks."""

import re
import sys

import calc


def module_with_its_loss():
    import torch

    class WithItsLoss(torch.nn.Conv2d):
        def forward(self, images, targets):
            return (super().forward(images).mean((2, 3)) - targets).square().mean()

    return {
        "module": WithItsLoss(3, 4, 3),
        "images": torch.ones(2, 3, 16, 16),
        "targets": torch.ones(2, 4),
        "torch": torch,
    }


def users_variables(snippet):
    """What a snippet takes from the program that it is pasted into, or from the file of ours that it goes in."""
    if "torch.onnx.export" in snippet:
        import torch

        return {"model": torch.nn.Conv2d(3, 4, 3), "torch": torch}
    if "input_ids" in snippet:
        return {"model": calc.load("bert")}
    if "model.export" in snippet:
        import keras
        import numpy

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        model(numpy.ones((2, 4)))
        return {"model": model}
    if "@rule" in snippet:
        from calc.runtimes.pytorch.rules import elementwise

        return vars(elementwise) | {"rule": lambda _: lambda function: function}
    return {"model": calc.load("model.onnx")} | (
        module_with_its_loss() if re.search(r"\b(module|torch)\b", snippet) else {}
    )


if __name__ == "__main__":
    exec(sys.argv[1], {"calc": calc} | users_variables(sys.argv[1]))
