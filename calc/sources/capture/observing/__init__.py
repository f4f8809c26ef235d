"""A live PyTorch module becomes a model. This is the only part of `calc` that imports torch."""

from calc.core.errors import Error

try:
    import torch  # noqa: F401
except ModuleNotFoundError:
    raise Error("Capturing a module needs PyTorch. Run it where your model runs, or pip install torch.") from None

from calc.sources.capture.observing.session import capture

__all__ = ["capture"]
