"""What the recorder needs to know of an operator, from its schema and its tags."""

from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

_COSTLY = {"convolution", "mm", "addmm", "bmm", "baddbmm", "addbmm", "_scaled_mm", "_grouped_mm", "_int_mm"}
_DYNAMIC = {"nms", "nonzero", "masked_select", "bincount", "unique_dim", "unique_consecutive", "_unique", "_unique2"}
_READS = {"_local_scalar_dense", "equal", "allclose"}
_LEAVE_VALUES = {"_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"}  # no step overflows
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
# The arguments that the rules read. No other is recorded, since it might hold the user's data.
_RECORDED = {
    "stride",
    "padding",
    "dilation",
    "transposed",
    "groups",
    "group",
    "dim",
    "training",
    "normalized_shape",
    "reduction",
}


class Operator:
    def __init__(self, function: Any) -> None:
        schema, tags = function._schema, function.tags
        library, _, self.name = schema.name.partition("::")
        self.function, self.recorded_name = function, self.name if library == "aten" else schema.name
        self._names = [each.name for each in schema.arguments]
        self.written = {each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write}
        aliases = any(each.alias_info for each in schema.returns)
        reshapes = torch.Tag.inplace_view in tags and not self.name.startswith("resize")
        self.is_view = (aliases and not self.written) or reshapes or self.name in ("_unsafe_view", "set_")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
        self.is_composite = library != "prim" and has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))
        self.returns_one = len(schema.returns) == 1 and not isinstance(schema.returns[0].type, torch.ListType)
        self.returns_first = self.returns_one and aliases and self.name.endswith("_")
        self.writes_lists = bool(self.written) and not schema.returns
        self.only_writes = not schema.returns or (self.returns_first and not self.name.startswith("resize"))
        self.is_costly, self.reads = self.name in _COSTLY, self.name in _READS
        self.leaves_values, self.is_uninitialised = self.name in _LEAVE_VALUES, self.name in _UNINITIALISED
        # Their numbers change no shape, and may change with every step.
        self._ignores_numbers = torch.Tag.pointwise in tags or self.name.startswith("_foreach")

    def is_dynamic(self, arguments: Sequence[Any], options: dict[str, Any]) -> bool:
        """Whether the size of its result depends on values."""
        return self.name in _DYNAMIC or (self.name == "repeat_interleave" and options.get("output_size") is None)

    def tensors(self, arguments: Sequence[Any], options: dict[str, Any], kind: Any = Tensor) -> list[tuple[str, Any]]:
        """Each with its argument's name."""
        found = []
        for name, each in (*zip(self._names, arguments, strict=False), *options.items()):
            if isinstance(each, kind):
                found.append((name, each))
            elif isinstance(each, list | tuple):
                found += [(name, x) for x in each if isinstance(x, kind)]
        return found

    def options(self, arguments: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
        named = (*zip(self._names, arguments, strict=False), *options.items())
        return {name: each for name, each in named if name in _RECORDED and isinstance(each, int | list)}

    def key(self, arguments: Sequence[Any], options: dict[str, Any]) -> Hashable:
        """Equal for calls whose results are laid out alike. None where there is nothing to keep."""
        return None if self.written else (self, self._key([*arguments]), *options, self._key([*options.values()]))

    def laid_out(self, arguments: Sequence[Any], results: Any) -> Any:
        """cuDNN's results are channels-last if the input or the weight is. The meta kernel looks at the input alone."""
        if self.name != "convolution" or arguments[1].ndim < 4:
            return results
        formats = {suggest_memory_format(each) for each in arguments[:2]} - {torch.contiguous_format}
        return results.contiguous(memory_format=formats.pop()) if formats else results

    def _key(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            return given.shape, given.stride(), given.dtype
        if isinstance(given, list | tuple):
            return tuple([self._key(each) for each in given])
        is_number = isinstance(given, int | float)
        return type(given) if is_number and self._ignores_numbers else (type(given), given)


operator_for = cache(Operator)
