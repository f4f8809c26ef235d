"""A tiny eager PyTorch without values: strided tensors over counted storage, an autograd tape, and autocast.

A storage records its own free when Python drops the last reference to it, as PyTorch's does. So a rule reads like the
code that it mirrors: a local variable is a temporary, and an unused result is scratch. This needs reference counting,
and no cycles among tensors: a `backward` must not close over a tensor, but get what it needs through `saved`.

One step is simulated, or two under DDP and DataParallel, whose second differs. Later steps repeat its events, less its
persistent buffers, and are replayed until one reserves nothing new. Of repeated blocks only the first and the last are
simulated. If their events differ, all are. A loop calls a strategy, so the two add up instead of multiplying.
"""

from calc.runtimes.pytorch.tracing import trace

__all__ = ["trace"]
