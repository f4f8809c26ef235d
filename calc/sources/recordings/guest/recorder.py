"""Run each operator on the meta device, and write down what it allocates. `../recording.py` declares the format."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .dispatching import QuietMode
from .lines import Lines
from .operators import Operator, operator_for
from .patching import Function, patch
from .values import MOST_BYTES, Content, Pending, View, on_host

CARD, META = torch.device("cuda", 0), torch.device("meta")

BASE: Any = torch._C.TensorBase  # its attributes tell the truth
_is_meta, _storage_of = BASE.is_meta.__get__, BASE.untyped_storage
_MOST_KEPT_BYTES = 1 << 22  # of real numbers from the host: larger ones are weights or pictures, which decide no size
_ON_META = {"device": META, "generator": None}
_LOSS = 0.5  # what a number reads as that sums up made-up ones


class CannotFollow(BaseException):
    """No Exception, so that the script's own handlers let it through."""


class _Thread(threading.local):
    inside = False  # our own code is running, which sees tensors as they are

    def __init__(self) -> None:
        self.cast_weights: dict[Tensor, Tensor] = {}  # autocast's cache


THREAD = _Thread()


@contextmanager
def unrecorded() -> Iterator[None]:
    before, THREAD.inside = THREAD.inside, True
    try:
        yield
    finally:
        THREAD.inside = before


class Block:
    """The memory of one storage, which holds it as an attribute and so frees it."""

    __slots__ = ("bound", "content", "entry", "number", "recorder")

    def __init__(self, recorder: "Recorder", size: int, certain: bool) -> None:
        self.recorder, self.number, self.content = recorder, len(recorder.storages), Content(guessed=True)
        self.entry: dict[str, Any] = {"bytes": size}
        self.bound: tuple[int, int] | None = None  # an extent that was guessed, and the most that it can be
        recorder.storages.append(None)
        if certain:
            self.confirm()

    def confirm(self) -> None:
        """C++ makes tensors "where that one is", which reads as meta. One is on the card once it meets the card's."""
        if self.recorder.storages[self.number] is None:
            self.recorder.storages[self.number] = self.entry
            self.recorder.live_bytes += self.entry["bytes"]
            self.recorder.peak_bytes = max(self.recorder.peak_bytes, self.recorder.live_bytes)

    @property
    def address(self) -> int:
        return (self.number + 1) << 40

    def __del__(self) -> None:
        if self.recorder.storages[self.number]:
            self.recorder.live_bytes -= self.entry["bytes"]
            self.recorder.events.append({"free": self.number})


def block_of(storage: Any) -> Block | None:
    return getattr(storage, "_block", None)


def _block(x: Tensor) -> Block | None:
    try:
        return getattr(_storage_of(x), "_block", None) if _is_meta(x) else None
    except NotImplementedError:  # torch.func's wrappers have no storage, and nor has a sparse tensor
        functorch = torch._C._functorch
        return _block(functorch.get_unwrapped(x)) if functorch.is_functorch_wrapped_tensor(x) else None


def on_card(x: Tensor) -> bool:
    block = _block(x)
    return block is not None and block.recorder.storages[block.number] is not None


def label(x: object, part: str) -> None:
    if isinstance(x, Tensor) and (block := _block(x)):
        block.entry["part"] = part


def label_weights(module: Any) -> None:
    for tensor in (*vars(module).get("_parameters", {}).values(), *vars(module).get("_buffers", {}).values()):
        label(tensor, "weights")


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "_Layout":
        return cls(tuple(x.shape), x.stride(), x.dtype)


class Recorder:
    def __init__(self, folder: str) -> None:
        self.lines = Lines(folder)
        self.storages: list[dict[str, Any] | None] = []  # None for one that never was on the card
        self.events: list[dict[str, Any]] = []
        self.calls: dict[Any, int] = {}
        self.settings: dict[str, Any] = {}
        self.guessed_lines: dict[int, None] = {}
        self.refusal: str | None = None
        self.live_bytes = self.peak_bytes = self.backward_calls = self.inference_calls = 0
        self.in_optimizer = False
        self.after_call: Function = lambda: None
        self._results: dict[Any, Any] = {}  # layouts by call, since most meta kernels are slow Python
        self._lock = threading.RLock()

    def install(self) -> None:
        torch._C._set_only_lift_cpu_tensors(True)  # or a list's values would go to the card unseen
        self._mode = _Mode(self)  # PyTorch 2.5 frees one that only its stack holds
        self._mode.__enter__()  # type: ignore[no-untyped-call]

        @patch(threading.Thread, "_bootstrap_inner")
        def in_every_thread(original: Function, thread: threading.Thread) -> None:
            with _Mode(self):
                original(thread)

    def mark(self, mark: str, **more: int) -> None:
        self.events.append({"mark": mark, **more})

    def refuse(self, what: str) -> NoReturn:
        self.refusal = what
        raise CannotFollow(what)

    def resized(self, storage: Any) -> None:
        if block_of(storage):
            storage._block = None
            storage._block = block = Block(self, storage.nbytes(), certain=True)
            self._write("resize_", (), [(_Layout((storage.nbytes(),), (1,), torch.uint8), block)], {})

    def call(self, name: str, operands: Sequence[tuple[str, Any]], results: Sequence[Any], options: Any) -> None:
        """One that has made its `results` without the dispatcher."""
        with self._lock, unrecorded():
            self._record(name, operands, results, options, certain=True)
            self.inference_calls += not torch.is_grad_enabled() and name != "backward" and self._is_forward()

    def dispatch(self, function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        operator = operator_for(function)
        operands = operator.tensors(arguments, options)
        device = options.get("device")
        blocks = [_block(x) for _, x in operands]
        if not any(blocks) and (
            device is None or device.type == "cpu" or (operands and device == META and _is_meta(operands[0][1]))
        ):
            return function(*arguments, **options | ({"pin_memory": False} if options.get("pin_memory") else {}))
        with self._lock:
            certain = any(on_card(x) for _, x in operands) or (device is not None and device.type == "cuda")
            certain |= (bool(operands) and not any(blocks)) or not self._is_forward()
            for block in filter(None, blocks) if certain else ():
                block.confirm()
            for _, x in operands:
                if isinstance(x, torch.nn.Parameter):
                    label(x, "weights")
                if x.layout != torch.strided:
                    self.refuse("sparse tensors")
            if options.get("layout") not in (None, torch.strided):
                self.refuse("sparse tensors")
            if operator.is_costly and not all(_is_meta(x) for _, x in operands):  # the meta device lets it pass
                raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu")
            if operator.is_view:
                return function(*arguments, **options)
            if certain and (operator.reads or _leaves_the_card(operator, operands, device)):
                return self._read(function, arguments, options)
            if operator.name == "index" and any(x.dtype in (torch.bool, torch.uint8) for _, x in operands[1:]):
                return self._index_by_masks(*arguments)
            options = options | {name: each for name, each in _ON_META.items() if options.get(name)}
            return self._on_card(operator, operands, arguments, options, certain)

    def _on_card(self, operator: Operator, operands: Any, arguments: Any, options: Any, certain: bool) -> Any:
        views = self._viewed(arguments), self._viewed(options)
        values = None
        try:
            if operator.is_dynamic(arguments, options) and certain:
                raise NotImplementedError
            returned = self._on_meta(operator, arguments, options)
        except NotImplementedError:
            returned, values = self._on_cpu(operator, *views)
        results = [*returned] if isinstance(returned, tuple | list) else [returned]
        results = [each if isinstance(each, Tensor) and _is_meta(each) else None for each in results]
        made = [each is not None and _block(each) is None for each in results]
        self._record(operator.recorded_name, operands, results, operator.options(arguments, options), certain)
        guessed = any(block.content.guessed for _, x in operands if (block := _block(x)))
        if values is not None:
            self._hold(results, values, guessed)
            if guessed and operator.is_dynamic(arguments, options):
                self._bound(operator, operands, results)
        else:
            self._defer(operator, views, operands, [x for x, new in zip(results, made, strict=True) if new], guessed)
        self.inference_calls += operator.is_costly and not torch.is_grad_enabled() and self._is_forward()
        self.after_call()
        return returned

    def _on_meta(self, operator: Operator, arguments: Any, options: Any) -> Any:
        if operator.only_writes:
            return arguments[0] if operator.returns_first else None
        key = operator.key(arguments, options)
        if (known := self._results.get(key)) is not None:
            results = [x and torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=META) for x in known]
            return results[0] if operator.returns_one else results
        returned = operator.laid_out(arguments, operator.function(*arguments, **options))
        results = [returned] if operator.returns_one else returned
        if key and all(x is None or (isinstance(x, Tensor) and _is_meta(x) and not _block(x)) for x in results):
            self._results[key] = [None if x is None else _Layout.of(x) for x in results]
        return returned

    def _on_cpu(self, operator: Operator, arguments: Any, options: Any) -> tuple[Any, Sequence[Any]]:
        """For sizes that depend on values, and for an operator that has no meta kernel."""
        try:
            values = operator.function(*on_host(arguments), **on_host(options))
        except NotImplementedError:
            self.refuse(f"{operator.recorded_name}, an operator for CUDA alone")
        values = [values] if operator.returns_one else values or []
        if any(isinstance(x, Tensor) and (x.layout != torch.strided or x.is_nested) for x in values):
            self.refuse("sparse or nested tensors")
        results = [x.to(META).contiguous() if isinstance(x, Tensor) else x for x in values]
        return results[0] if operator.returns_one else results or None, values

    def _read(self, function: Any, arguments: Any, options: Any) -> Any:
        if function is torch.ops.aten._to_copy.default and _storage_of(arguments[0]).nbytes() > MOST_BYTES:
            return torch.empty_like(arguments[0], device="cpu", dtype=options.get("dtype"))
        options = {name: each for name, each in options.items() if name not in ("pin_memory", "non_blocking")}
        return function(*on_host(self._viewed(arguments, copying=False)), **on_host(self._viewed(options)))

    def _index_by_masks(self, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
        expanded: list[Tensor | None] = []
        for each in indices:
            if each is None or each.dtype not in (torch.bool, torch.uint8):
                expanded.append(each)
            else:
                expanded += self.dispatch(torch.ops.aten.nonzero.default, [each], {}).unbind(1)
        return self.dispatch(torch.ops.aten.index.Tensor, [x, expanded], {})

    def _viewed(self, given: Any, copying: bool = True) -> Any:
        """Arguments as they are now, for a call that may run later."""
        if isinstance(given, dict):
            return {name: self._viewed(each, copying) for name, each in given.items()}
        if isinstance(given, list | tuple):
            return [self._viewed(each, copying) for each in given]
        if not isinstance(given, Tensor):
            return given
        size, content = _storage_of(given).nbytes(), Content(guessed=True)
        if block := _block(given):
            content = block.content
        elif not _is_meta(given):
            most = _MOST_KEPT_BYTES * (not given.requires_grad) if given.is_floating_point() else MOST_BYTES
            if not copying or given.nbytes <= most:
                return given.clone() if copying else given
        return View(content, size, given.shape, given.stride(), given.storage_offset(), given.dtype)  # type: ignore[arg-type]

    def _defer(self, operator: Operator, views: Any, operands: Any, made: Sequence[Any], guessed: bool) -> None:
        """Say what the storages that it wrote hold now."""
        arguments, options = views
        every = [each for _, each in operator.tensors(arguments, options, View)]
        if operator.leaves_values:
            return
        guessed |= any(each.content.guessed for each in every)
        written = [x for name, x in operands if name in operator.written and _block(x)]
        sizes = [each.size for each in every] + [_storage_of(x).nbytes() for x in made]
        is_cheap = self._is_forward() and max(sizes, default=0) <= MOST_BYTES and not operator.writes_lists
        is_cheap &= not (operator.is_costly and (guessed or max(sizes) > _MOST_KEPT_BYTES))
        sums_up = guessed and not written and all(x.numel() == 1 and x.is_floating_point() for x in made)
        if not is_cheap or (sums_up and any(each.shape.numel() > 1 for each in every)) or operator.is_uninitialised:
            for x in (*made, *written):
                fill = _LOSS if sums_up and made else True if operator.name == "all" else None
                _storage_of(x)._block.content = Content(guessed=not operator.is_uninitialised, fill=fill)
            return
        before = [each for name, each in operator.tensors(arguments, options, View) if name in operator.written]
        call = Pending(operator.function, arguments, options, [], [])
        for x in (*made, *written):
            _storage_of(x)._block.content = Content(guessed, call)
        call.results.extend(self._viewed(made))
        call.written.extend((view, self._viewed(x).content) for view, x in zip(before, written, strict=False))

    def _hold(self, results: Sequence[Any], values: Sequence[Any], guessed: bool) -> None:
        for result, value in zip(results, values, strict=False):
            if result is not None:
                _storage_of(result)._block.content = Content(
                    guessed, data=value.clone(memory_format=torch.contiguous_format).untyped_storage()
                )

    def _bound(self, operator: Operator, operands: Any, results: Sequence[Any]) -> None:
        """The count came from made-up values. It can be as large as what it was selected from."""
        self.guessed_lines[self.lines.now()] = None
        source = operands[0][1]
        most = len(source) if operator.name == "nms" else source.numel()
        for result in results:
            if result is not None and result.ndim and 1 < len(result) < most:
                _storage_of(result)._block.bound = len(result), most

    def _record(self, name: str, operands: Any, results: Sequence[Any], options: Any, certain: bool) -> None:
        inputs = [(key, x is not None and _block(x), x) for key, x in operands]
        bounds = [block.bound for _, block, _ in inputs if block and block.bound]
        outputs = []
        for x in results:
            storage = x is not None and _storage_of(x)
            block = storage is not False and block_of(storage)
            if storage is not False and (not block or block.entry["bytes"] < storage.nbytes()):  # or `out=` grew it
                storage._block = block = Block(self, storage.nbytes(), certain)
                if bound := next((each for each in bounds if each[0] in x.shape[:2]), None):
                    block.bound, block.entry["most_bytes"] = bound, storage.nbytes() * bound[1] // bound[0]
            outputs.append(block and (_Layout.of(x), block))
        self._write(name, [(key, block and (_Layout.of(x), block)) for key, block, x in inputs], outputs, options)

    def _write(self, name: str, inputs: Any, outputs: Any, options: Any) -> None:
        layouts = tuple((key, x and x[0]) for key, x in inputs), tuple(x and x[0] for x in outputs)
        call = self.calls.setdefault((name, *layouts, _frozen(options)), len(self.calls))
        phase = "forward" if self._is_forward() else "optimizer" if self.in_optimizer else "backward"
        self.backward_calls += phase == "backward"
        storages = [x[1].number for x in (*(each for _, each in inputs), *outputs) if x]
        self.events.append({"call": call, "line": self.lines.now(), "phase": phase, "storages": storages})
        if phase == "forward" and not torch.is_grad_enabled():
            self.events[-1]["no_grad"] = True

    def _is_forward(self) -> bool:
        return not self.in_optimizer and torch._C._current_graph_task_id() < 0


def _frozen(options: dict[str, Any]) -> Any:
    return tuple((name, tuple(each) if isinstance(each, list) else each) for name, each in options.items())


def _leaves_the_card(operator: Operator, operands: Any, device: torch.device | None) -> bool:
    if operator.name == "copy_":
        return not _is_meta(operands[0][1])
    return operator.name == "_to_copy" and device is not None and device.type == "cpu"


class _Mode(QuietMode):  # type: ignore[no-untyped-call]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if THREAD.inside:
            return func(*args, **kwargs or {})
        if operator_for(func).is_composite:  # inference_mode hands these over whole
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
        THREAD.inside = True
        try:
            return self._recorder.dispatch(func, args, kwargs or {})
        finally:
            THREAD.inside = False
