"""From a run to its trace on one kind of card."""

from collections.abc import Sequence
from math import prod

from calc.core.assumptions import Assumptions
from calc.core.units import parse_version
from calc.devices.hardware import Hardware
from calc.runtimes.pytorch.inductor import compile_model
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.tensor import Storage, Tensor
from calc.runtimes.recorded import operators
from calc.runtimes.recorded.operators import Operands, Tape, tensor_on
from calc.sources.recordings.recording import Call, Event, Layout, Run
from calc.sources.recordings.survey import Survey, is_foreign
from calc.traces.events import Part, Phase, encode
from calc.traces.rows import LayerRun, WeightRow
from calc.traces.trace import Trace

# Under a dispatch mode autograd makes a new tensor for these, where on a card it writes into the first operand.
_IN_PLACE_IN_BACKWARD = {"add", "index_put", "index_add", "scatter", "scatter_add", "masked_fill"}
_FREES_AHEAD = 2  # the operands of such a call go right after it


def trace(run: Run, survey: Survey, hardware: Hardware, torch_version: str | None, worst_case: bool) -> Trace:
    version = parse_version(torch_version or "")
    process = Process(hardware=hardware, assumptions=Assumptions(worst_case), torch_version=version)
    # A recording doesn't tell which calls were inside the compiled code.
    if run.compile and not process.assumptions.in_worst_case("torch.compile saving nothing"):
        process.dataflow = []
    timed = _Playback(run, survey, process).play()
    doubt = 0 if process.dataflow is None else compile_model(process, cuda_graphs=run.compile == "reduce-overhead")
    return Trace(
        devices=process.devices(steps=0),
        layer_names=run.lines,
        weights=lambda: _weights(run),
        layers=lambda: _layers(run),
        notes=(*survey.notes, *process.notes),
        decisions=process.decisions,
        assumptions=(*survey.assumptions, *process.assumptions.readings),
        unseen_bytes=survey.unseen_bytes + doubt,
        kernels=() if run.is_snapshot else (process.kernels.finish(len(run.lines), ()),) * timed,
    )


class _Playback:
    def __init__(self, run: Run, survey: Survey, process: Process) -> None:
        self._run, self._survey, self._process = run, survey, process
        self._storages: dict[int, Storage] = {}
        self._tapes: dict[int, Tape] = {}  # by the storage of its token
        self._step, self._evaluates = 1, survey.evaluates(1)

    def play(self) -> bool:
        """Whether it has kernels to time: those of a usual step, or else of the last batch, or else of it all."""
        process, survey, kernels = self._process, self._survey, None
        for position, event in enumerate(self._run.events):
            if event.call is not None:
                self._call(event, self._run.calls[event.call], position)
            elif event.free is not None:
                self._tapes.pop(event.free, None)
                self._storages.pop(event.free, None)
            elif event.mark == "empty_cache":
                process.empty_cache()
            elif event.mark == "step":
                kernels = process.kernels.log.copy() if self._step == survey.usual_step else kernels
                process.kernels.start_step()
                self._step += 1
                self._evaluates = survey.evaluates(self._step)
            elif not survey.steps:
                kernels = process.kernels.log.copy() if len(process.kernels.log) > len(kernels or ()) else kernels
                process.kernels.start_step()
        process.kernels.log[:] = kernels or process.kernels.log
        for storage in self._storages.values():  # still there when the recording ends
            storage.buffer = None
        return bool(process.kernels.log)

    def _call(self, event: Event, call: Call, position: int) -> None:
        process, numbers = self._process, iter(event.storages)
        phase = Phase.VALIDATION if event.no_grad and self._evaluates else Phase(event.phase)
        process.moment = encode(self._step, phase, event.line)
        process.thread = "autograd" if phase == Phase.BACKWARD else "main"
        process.part = Part.ACTIVATIONS if event.phase == "forward" else Part.TEMPORARIES
        inputs = [self._tensor(next(numbers), x) if x else None for x in call.inputs]
        outputs = [(next(numbers), x) if x else None for x in call.outputs]
        results = self._results(event, call, inputs, position)
        for output, result in zip(outputs, results or (), strict=False):
            if output and result and output[0] not in self._storages:
                self._adopt(output[0], result.storage)
        made = [each and self._tensor(*each) for each in outputs]
        if results is None:
            operators.launch(process, call, inputs, made)
        if is_foreign(call.operator) and process.assumptions.in_worst_case("scratch in operators that have no rule"):
            process.scratch(sum(each.bytes for each in (*inputs, *made) if each))

    def _results(self, event: Event, call: Call, inputs: Operands, position: int) -> Operands | None:
        process = self._process
        if "requires_grad" in call.options:
            results, self._tapes[event.storages[-1]] = operators.whole(process, call, inputs)
            return results
        if call.operator == "backward":  # a graph that is retained has no tape for its second pass
            tape = self._tapes.pop(event.storages[0], None)
            return tape and operators.whole_backward(process, tape, inputs[1:])
        if (
            event.phase == "backward"
            and call.operator in _IN_PLACE_IN_BACKWARD
            and self._overwrites(event, call, position)
        ):
            operators.launch(process, call, inputs, inputs[:1])
            return inputs[:1]
        return operators.results_of(process, call, inputs)

    def _overwrites(self, event: Event, call: Call, position: int) -> bool:
        first, last = event.storages[0], event.storages[-1]
        freed = (each.free for each in self._run.events[position + 1 : position + 1 + _FREES_AHEAD])
        alike = call.inputs[0] == call.outputs[0] and self._storages[first].size == self._run.storages[last].bytes
        return alike and first in freed

    def _tensor(self, number: int, layout: Layout) -> Tensor:
        if number not in self._storages:
            recorded, process = self._run.storages[number], self._process
            is_bounded = recorded.most_bytes and process.assumptions.in_worst_case("every value being selected")
            process.stream = recorded.stream
            self._adopt(number, Storage(process, recorded.most_bytes if is_bounded else recorded.bytes, 0))
            process.stream = 0
        return tensor_on(self._storages[number], layout)

    def _adopt(self, number: int, storage: Storage) -> None:
        recorded, process = self._run.storages[number], self._process
        if storage.buffer is not None and recorded.most_bytes and process.assumptions.worst_case:
            process.buffers.sizes[storage.buffer] = recorded.most_bytes
        if recorded.part:
            storage.relabel(Part(recorded.part))
        self._storages[number] = storage


def _outputs(run: Run) -> Sequence[tuple[Event, Call, int, Layout]]:
    """Each storage with the call that made it."""
    found = []
    for event, new in run.allocations():
        if new and event.call is not None:
            call = run.calls[event.call]
            layouts = zip(event.storages, filter(None, (*call.inputs, *call.outputs)), strict=True)
            found += [(event, call, number, layout) for number, layout in dict(layouts).items() if number in new]
    return found


def _weights(run: Run) -> list[WeightRow]:
    """Numbered, since a recording has no names. One that is freed early, as autocast's copies are, is left out."""
    last_call = max(at for at, event in enumerate(run.events) if event.call is not None)
    freed, rows = {event.free for event in run.events[:last_call]}, list[WeightRow]()
    for event, _, number, layout in _outputs(run):
        if run.storages[number].part == "weights" and number not in freed:
            size = run.storages[number].bytes
            shape = (size,) if run.is_snapshot else layout.shape
            name, line = f"weight {len(rows) + 1}", run.lines[event.line]
            rows.append(WeightRow(name, "", line, shape, layout.dtype, prod(shape), size, trainable=False))
    return rows


def _layers(run: Run) -> list[LayerRun]:
    """A row for each line, with the largest tensor that it made."""
    rows = [LayerRun(line, "", "", (), "", 0, 0, exact=True) for line in run.lines]
    for event, call, number, layout in _outputs(run):
        storage, line = run.storages[number], run.lines[event.line]
        if not storage.part and storage.bytes > rows[event.line].output_bytes:
            shape = (storage.bytes,) if run.is_snapshot else layout.shape
            rows[event.line] = LayerRun(
                line, "", call.operator, shape, layout.dtype, storage.bytes, 0, not storage.most_bytes
            )
    return rows
