"""Rotary position embeddings, as transformers spells them out."""

from collections.abc import Sequence

from calc.core.dtypes import FLOAT32
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.rules.elementwise import apply, minus, plus, times
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.rules.views import cat, narrow, split_last
from calc.runtimes.pytorch.tensor import Tensor


@rule("RotaryTable")
def rotary_table(call: Call, x: Tensor, *_: Tensor) -> Sequence[Tensor]:
    """The cosines and the sines, worked out in float32."""
    _angles = x.new_result(call.shape, FLOAT32)
    tables = [x.new_result(call.shape, FLOAT32) for _ in range(2)]
    return tables if call.attribute("in_float32") else [table.to(x.dtype) for table in tables]


@rule("Rotary")
def rotary(call: Call, query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    style = call.attribute("style")
    rotated = [_STYLES[style](x, cos, sin) for x in (query, key) if x]
    return [aten.cast(x, query.dtype) for x in rotated] if style == "float32" else rotated


def _whole(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return plus(times(x, cos), times(_rotate_half(x), sin))


def _rotate_half(x: Tensor) -> Tensor:
    first, second = narrow(x, x.shape[-1] // 2), narrow(x, x.shape[-1] // 2)
    return cat([apply("Neg", second), first])


def _partial(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rest of the head is passed through, even where there is none."""
    turned, passed = narrow(x, cos.shape[-1]), narrow(x, x.shape[-1] - cos.shape[-1])
    return cat([_whole(turned, cos, sin), passed])


def _by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = split_last(x, cos.shape[-1], cos.shape[-1])
    return cat([minus(times(first, cos), times(second, sin)), plus(times(second, cos), times(first, sin))])


_STYLES = {"whole": _whole, "float32": _whole, "partial": _partial, "halves": _by_halves}
