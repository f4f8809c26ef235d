"""A dispatch mode that records a forward pass on the meta device.

Autograd's dispatch keys are off while it runs. So it sees each call as the module made it (`linear`, not `t` and
`addmm`), and a tensor dies when Python drops it. What autograd would keep is the simulator's business.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import zip_longest
from math import prod
from typing import Any

import torch
from torch import Tensor

from calc.core.errors import Error
from calc.sources.capture.observing import derivatives
from calc.sources.capture.observing.kernels import LOWERINGS, hidden_scratch, results_on_meta
from calc.sources.capture.observing.operators import Translation, translate
from calc.sources.capture.observing.tape import ObservedCall, Tape
from calc.sources.capture.observing.tensors import CARD, memory_of, resized, stand_in
from calc.sources.capture.observing.values import LARGEST_COMPUTED, Answers, NeedsValues
from calc.sources.capture.recording import Attribute
from calc.sources.recordings.guest import autocast
from calc.sources.recordings.guest.dispatching import QuietMode, operands, with_operands

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_REDUCTION = getattr(torch.Tag, "reduction", None)
_READ_BACK = frozenset({"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"})
_SIZED_BY_VALUES = frozenset(
    {"nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "nms"}
)
_READ_ON_HOST = ("lengths", "batch_sizes")  # of packed sequences
_CUBLAS = frozenset({"mv", "addmv", "dot", "addbmm", "_grouped_mm"})


class Operator:
    def __init__(self, func: Any) -> None:
        arguments = func._schema.arguments
        self.func, self.name = func, str(func._schema.name).partition("::")[2]
        self.parameters, self.defaults = [each.name for each in arguments], [*map(_default, arguments)]
        self.positional = sum(not each.kwarg_only for each in arguments)
        writes = (at for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write)
        self.written = next(writes, None)  # the argument that it changes in place
        self.composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)

    def __call__(self, values: Sequence[Any], func: Any = None) -> Any:
        named = zip(self.parameters[self.positional :], values[self.positional :], strict=True)
        return (func or self.func)(*values[: self.positional], **dict(named))


_operator = cache(Operator)


def _default(argument: Any) -> Any:
    """The schema holds these two as numbers."""
    enumerated = {"MemoryFormat": torch.contiguous_format, "Optional[ScalarType]": torch.int64}
    value = argument.default_value
    return value if value is None else enumerated.get(str(argument.real_type), value)


@dataclass
class Shared:
    """What the passes of one capture have worked out."""

    keys: tuple[Any, Any]  # the dispatch keys that are included and excluded while autograd is on
    results: dict[Hashable, Any] = field(default_factory=dict)
    scratch: dict[Hashable, dict[str, Attribute]] = field(default_factory=dict)
    derivatives: dict[Hashable, dict[str, Attribute]] = field(default_factory=dict)


class Observer(QuietMode):
    def __init__(self, tape: Tape, shared: Shared, answers: Answers, half: torch.dtype | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape, self.shared, self.answers = tape, shared, answers
        self.autocast = half
        self.grad_enabled = True  # as the module's code set it, which a custom Function's forward can't see
        self.is_example = False  # the pass that notes the answers
        self.computes_all = False
        self.differentiates = False  # a pass that only shows sizes need not
        self.autograd_is_on = False  # only while one operator's derivative is watched
        self.depends_on_types = False
        self.guesses: dict[str, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = _operator(func), kwargs or {}
        named = zip(op.parameters[len(args) :], op.defaults[len(args) :], strict=True)
        values = [*args, *(kwargs.get(name, default) for name, default in named)]
        with torch._C.DisableTorchFunction():
            names_the_card = any(isinstance(each, torch.device) and each == CARD for each in values)
            if names_the_card or any(each.is_meta for each in operands(values)):
                return self._on_card(op, values)
            if any(each.requires_grad for each in operands(values)):
                raise Error("it uses a parameter that is not one of the module's. Register it in the module")
            return func(*args, **kwargs)

    def _on_card(self, op: Operator, values: list[Any]) -> Any:
        arguments = dict(zip(op.parameters, values, strict=True))
        if op.name in ("to", "type_as", "_to_copy"):
            self.depends_on_types = True
        if op.name in _READ_BACK or (op.name == "_to_copy" and (arguments["device"] or CARD) != CARD):
            return self._read_back(op, values)
        if op.name == "_to_copy" and not values[0].is_meta:
            return self.uploaded(values[0].to(arguments["dtype"] or values[0].dtype))
        if op.written is not None and not all(each.is_meta for each in operands(values[op.written])):
            raise Error("it writes to a tensor on the host, which fails on a GPU. Make that with device=x.device")
        if not (op.composite and op.name in ("to", "type_as")) and op.name != "copy_":
            on_card = {name: each for name, each in arguments.items() if name not in _READ_ON_HOST}
            arguments |= {name: with_operands(each, self._adopted) for name, each in on_card.items()}
            values = [*arguments.values()]
        if op.name == "_pack_padded_sequence":
            self.guesses["Packed sequences keep the example's lengths, whatever the sequence is set to."] = None
        if op.name.startswith("embedding") and arguments.get("sparse"):
            self.guesses["An embedding's sparse gradient is counted as a dense one, which is larger."] = None
        if op.name in _SIZED_BY_VALUES or (op.name == "repeat_interleave" and "self" not in arguments):
            return self._sized_by_values(op, values)
        if layer := translate(op.name, arguments):
            return self._record(op, values, layer)
        self.depends_on_types |= op.name in autocast.OPERATORS
        if self.autocast and op.name in autocast.OPERATORS:
            with self:
                values = self._as_autocast_passes(op, values, self._cast)
            with self.autocast_as(None):
                return self._without_rule(op, values)
        return self._without_rule(op, values)

    def _without_rule(self, op: Operator, values: list[Any]) -> Any:
        with self:
            if op.name in LOWERINGS and (result := LOWERINGS[op.name](op.func, *values)) is not NotImplemented:
                return result
            if op.composite:
                return op(values, partial(op.func._op_dk, _COMPOSITE))
        self.depends_on_types = True
        return self._record(op, values, None)

    @contextmanager
    def autocast_as(self, half: torch.dtype | None) -> Iterator[None]:
        before = self.autocast, self.tape.context
        self.autocast = half
        self.tape.context = {**before[1], "autocast": str(half or "off").removeprefix("torch.")}
        try:
            yield
        finally:
            self.autocast, self.tape.context = before

    @contextmanager
    def with_autograd(self) -> Iterator[None]:
        self.autograd_is_on = True
        try:
            with torch._C._ForceDispatchKeyGuard(*self.shared.keys), torch.enable_grad():
                yield
        finally:
            self.autograd_is_on = False

    def _as_autocast_passes(
        self, op: Operator, values: list[Any], cast: Callable[[Tensor, torch.dtype], Tensor]
    ) -> list[Any]:
        assert self.autocast
        eligible = (torch.float32, torch.float16, torch.bfloat16)
        if op.name in autocast.FLOAT_RESULTS and "dtype" in op.parameters and values[0].dtype in eligible:
            at = op.parameters.index("dtype")
            return [*values[:at], values[at] or torch.float32, *values[at + 1 :]]
        dtype = autocast.operand_type(op.name, self.autocast, [each.dtype for each in operands(values)])
        return list(with_operands(values, lambda x: cast(x, dtype) if x.dtype in eligible and x.dtype != dtype else x))

    def _cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        copy = x.to(dtype)
        if x.is_meta and dtype == self.autocast:
            self.tape.calls[-1].kind = "ToHalf"  # which keeps a parameter's copy
        return copy

    def _adopted(self, tensor: Tensor) -> Tensor:
        """A tensor that the module holds without registering it is taken to be moved to the card for the call."""
        if id(tensor) in self.tape.variables or not (tensor.ndim or tensor.is_meta):
            return tensor
        if tensor.requires_grad:
            raise Error("it uses a parameter that is not one of the module's. Register it in the module")
        return self.uploaded(tensor)

    def uploaded(self, tensor: Tensor) -> Tensor:
        copy = stand_in(tensor)
        self.depends_on_types = True
        self.tape.add("to", Translation("Observed", ()), [copy])
        self.tape.variables[id(copy)].real = None if tensor.is_meta else tensor.cpu().clone()
        return copy

    def _record(self, op: Operator, values: list[Any], layer: Translation | None) -> Any:
        tape, tensors = self.tape, operands(values)
        is_cast = layer and self.autocast and op.name in autocast.OPERATORS
        seen = self._as_autocast_passes(op, values, stand_in) if is_cast else values
        key = op.func, _signature(seen)
        result, is_view = self._results(op, seen, key)
        outputs, in_place = operands(result), op.written is not None
        if not outputs:
            return result
        source = tape.variables.get(id(operands(values[op.written or 0])[0])) if in_place or is_view else None
        real = self._computed(op, values, outputs)
        if in_place and source:
            (source.base or source).spoilt |= real is None
            if source.value.stored or (source.value.requires_grad and not torch.is_grad_enabled()):
                return result  # it allocates nothing, and changes no history
        layer = layer and self._as_linear(layer)
        call = tape.add(op.name, layer or Translation("Observed", tuple(tensors)), outputs, in_place)
        if not layer:
            self._describe(call, op, values, key, is_view and ("packed" if outputs[0].is_contiguous() else "strided"))
        elif layer.kind == "Linear" and not (call.inputs[1] and call.inputs[1].stored):
            call.kind = "Affine"
        for tensor, elements in zip_longest(outputs, operands(real)):
            variable = tape.variables[id(tensor)]
            if not in_place:
                variable.real, variable.base = elements, source and (source.base or source)
            elif variable.base and variable.value.requires_grad and not variable.base.value.stored:
                variable.base.written.append(variable.value)
        return result

    def _as_linear(self, layer: Translation) -> Translation:
        """Some modules spell a Linear as `x @ weight.T`."""
        if layer.kind == "MatMul" and layer.inputs[1].ndim == 2 and self.tape.calls[-1:]:
            last, matrix = self.tape.calls[-1], self.tape.read(layer.inputs[1])
            base = self.tape.variables[id(layer.inputs[1])].base
            was_transposed = last.kind == "Transpose" and last.outputs == [matrix]
            if was_transposed and base and base.value.stored and last.inputs == [base.value]:
                return Translation("Linear", (layer.inputs[0], base.reference()), {"outputs_axis": 0})
        return layer

    def _results(self, op: Operator, values: list[Any], key: Hashable) -> tuple[Any, bool]:
        """New tensors, or the one that is changed in place; and whether they are views of the first argument."""
        if op.written is not None:
            if torch.Tag.inplace_view in op.func.tags or "out" in op.parameters:
                return op(values), False
            if torch.Tag.pointwise in op.func.tags:  # their meta kernels are slow, and only check this
                target = values[op.written]
                for each in operands(values):
                    each.expand(target.shape)
            return values[op.written] if op.func._schema.returns else None, False
        if key not in self.shared.results:
            copies = with_operands(values, lambda x: stand_in(x) if x.is_meta else x)
            result = results_on_meta(op.name, op, copies)
            is_view = any(memory_of(a) == memory_of(b) for a in operands(result)[:1] for b in operands(copies[:1]))
            self.shared.results[key] = result, is_view
        result, is_view = self.shared.results[key]
        return with_operands(result, stand_in), is_view

    def _describe(self, call: ObservedCall, op: Operator, values: list[Any], key: Hashable, view: str | bool) -> None:
        flags = {"pointwise": torch.Tag.pointwise in op.func.tags, "cublas": op.name in _CUBLAS, "view": view}
        call.attributes |= {name: flag for name, flag in flags.items() if flag}
        call.attributes["operator"] = op.name
        if _REDUCTION in op.func.tags:
            axes = dict(zip(op.parameters, values, strict=True)).get("dim")
            call.attributes["axes"] = (axes,) if isinstance(axes, int) else tuple(axes or range(values[0].ndim))
        elif _REDUCTION is None and "keepdim" in op.parameters:
            self.guesses[f"This PyTorch does not tag reductions, so any scratch of {op.name} is left out."] = None
        if self.differentiates and not (view or call.in_place):
            call.attributes |= self._scratch(call, op, values, key)
        if not any(each.requires_grad for each in call.outputs):
            return
        requires_grad = tuple(bool(each and each.requires_grad) for each in call.inputs)
        if self.differentiates and (key, requires_grad) not in self.shared.derivatives:
            found: dict[str, Attribute] = {"keeps": tuple(range(len(requires_grad) + len(call.outputs)))}
            with suppress(Exception), self.with_autograd():  # a library may have written the derivative
                found = derivatives.of_operator(op, values, requires_grad, call.in_place and op.written == 0)
            self.shared.derivatives[key, requires_grad] = self.shared.derivatives[op.func] = found
        # At another size, only whether there is a derivative matters.
        call.attributes |= self.shared.derivatives.get((key, requires_grad)) or self.shared.derivatives.get(op.func, {})
        if "no_grad" in call.attributes:
            for each in call.outputs:
                each.requires_grad = False
        elif "gradients" not in call.attributes:
            self.guesses[f"The derivative of {op.name} could not be observed. It is taken to keep its operands."] = None

    def _scratch(self, call: ObservedCall, op: Operator, values: list[Any], key: Hashable) -> dict[str, Attribute]:
        if key not in self.shared.scratch:
            found = hidden_scratch(op.name, dict(zip(op.parameters, values, strict=True)), call.outputs[0].dtype)
            sizes = [prod(each.shape) if each else 0 for each in (*call.inputs, *call.outputs)]
            copies = with_operands(values, lambda x: stand_in(x) if x.is_meta else x)
            with suppress(RuntimeError):  # some read values, which the operator's meta kernel does not
                found |= derivatives.scratch_of(op.func, partial(op, copies), sizes)
            self.shared.scratch[key] = found
        return self.shared.scratch[key]

    def _computed(self, op: Operator, values: list[Any], outputs: Sequence[Tensor] = ()) -> Any:
        """The operator's real result, or None where that is unknown or not worth its time."""
        if not all((each := self.tape.variables.get(id(x))) and each.known for x in operands(values) if x.is_meta):
            return None
        if not self.computes_all and any(each.numel() > LARGEST_COMPUTED for each in outputs):
            return None
        if op.written is not None and (target := self.tape.variables.get(id(operands(values[op.written])[0]))):
            owner = (target.base or target).value
            if owner.stored and owner.requires_grad:
                return values[op.written]  # the user's own parameter must stay as it is
        real = with_operands(values, lambda x: self.tape.variables[id(x)].real if x.is_meta else x)
        real = [torch.device("cpu") if isinstance(each, torch.device) else each for each in real]
        if self.computes_all:
            return op(real)
        with suppress(RuntimeError, IndexError):  # the CPU lacks some kernels, and made-up values may not do
            return op(real)
        return None

    def _read_back(self, op: Operator, values: list[Any]) -> Any:
        place, answer = self.tape.place(op.name), self._computed(op, values)
        if answer is not None:
            if self.is_example:
                self.answers.note(place, answer.clone() if isinstance(answer, Tensor) else answer)
            return answer
        if self.is_example or place not in self.answers:
            raise NeedsValues
        answer = self.answers[place]
        return resized(answer, tuple(values[0].shape)).clone() if isinstance(answer, Tensor) else answer

    def _sized_by_values(self, op: Operator, values: list[Any]) -> Any:
        """The first result keeps the share of the first operand that it had in the example."""
        place, source = self.tape.place(f"size of {op.name}"), operands(values)[0]  # the call has a place too
        real = self._computed(op, values)
        if self.is_example and real is not None:
            self.answers.note(place, (tuple(source.shape), with_operands(real, stand_in)))
        elif self.is_example or place not in self.answers:
            raise NeedsValues
        shape, example = self.answers[place]

        def scaled(x: Tensor) -> Tensor:
            leading = [extent * source.numel() // max(torch.Size(shape).numel(), 1) for extent in x.shape[:1]]
            extents = source.shape if x.shape == shape and op.name.startswith("_unique") else (*leading, *x.shape[1:])
            return torch.empty(extents, dtype=source.dtype if x.is_floating_point() else x.dtype, device=CARD)

        result = with_operands(example, scaled)
        outputs, inputs = operands(result), tuple(operands(values))
        layer = Translation("Observed", inputs, {"operator": op.name, "keeps": tuple(range(len(inputs)))})
        self.tape.add(op.name, layer, outputs).by_values = self.depends_on_types = True
        for tensor, elements in zip(outputs, operands(real), strict=False):
            self.tape.variables[id(tensor)].real = elements if elements.shape == tensor.shape else None
        self.guesses["Some sizes depend on values. They keep the share that the example showed."] = None
        return result


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)
