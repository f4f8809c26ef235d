"""Will this model fit on that GPU, and if not, what should change?

    model = calc.load("resnet50.onnx")
    calc.estimate(model, calc.Scenario(mode="train", batch=32, gpu="t4")).verdict

`__init__.pyi` lists the public interface. Each name is imported on first use, so that `vramplan --help` stays quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
