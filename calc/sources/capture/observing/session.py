"""One capture: a pass for each mode, precision and size that it takes to know the module."""

import inspect
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn

from calc.core.errors import Error
from calc.network.model import Model
from calc.sources.capture.model import MODES, CapturedModel
from calc.sources.capture.observing.examples import Examples, Sizes, name_of, other_sizes
from calc.sources.capture.observing.passes import Failed, Pass, Runner, Settings
from calc.sources.capture.observing.programs import loops_over, program_of
from calc.sources.capture.observing.tensors import dtype_of
from calc.sources.capture.observing.values import Answers
from calc.sources.capture.recording import AUTOCAST, FULL, HALF, ForwardPass, Recording, Repetition, Weight

_READS_VALUES = "The module's code reads values. It is taken to go the way that it did on the example."
_RUN = "Give the whole script to vramplan run"
_ONE_AT_A_TIME = threading.Lock()  # parts of torch are replaced during a pass


def capture(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Model:
    """Observe a module on example inputs, given as it takes them. It needs no GPU, and is left as it was.

    The batch is the first axis of the first input, as a rule. docs/capture.md says what is observed, and the limits.
    """
    _check(module)
    with _ONE_AT_A_TIME, torch.inference_mode(False):
        runner = Runner(module, Examples(module, arguments, keywords))
        if _takes_sequence_first(module, runner):
            runner = Runner(module, Examples(module, arguments, keywords, sequence_first=True))
        by_mode: dict[str, dict[str, ForwardPass]] = {}
        failures: dict[str, Failed] = {}
        for mode in MODES:
            try:
                if mode == "train" and hasattr(module, "training_step"):
                    raise Failed("its training_step", Error(f"a capture follows only forward. {_RUN}"))
                by_mode[mode] = _programs(runner, mode)
            except Failed as failure:
                failures[mode] = failure
        marked = _marked_blocks(module, runner) if "train" in by_mode else ()
    if not by_mode:
        cause = failures["train" if module.training else "infer"]
        raise Error(f"{type(module).__name__} can't be captured {cause}.") from cause.__cause__
    for mode, cause in failures.items():
        warnings.warn(f"The capture lacks {MODES[mode]} mode. The module failed {cause}.", stacklevel=2)
    programs = list({id(each): each for variants in by_mode.values() for each in variants.values()}.values())
    index = {id(each): at for at, each in enumerate(programs)}
    recording = Recording(
        torch_version=str(torch.__version__),
        float_type=dtype_of(runner.float_type),
        weights={
            name: Weight(tuple(each.shape), dtype_of(each.dtype), isinstance(each, nn.Parameter), name in runner.frozen)
            for name, each in runner.state.weights.items()
        },
        example=runner.examples.extents,
        programs=tuple(programs),
        variants={mode: {name: index[id(each)] for name, each in found.items()} for mode, found in by_mode.items()},
        failures={mode: failure.where for mode, failure in failures.items()},
        marked_blocks=marked,
    )
    model = CapturedModel(type(module).__name__, recording)
    for note in model.notes:
        warnings.warn(note.text, stacklevel=2)
    return model


def _check(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise Error(f"Expected a torch.nn.Module, not {type(module).__name__}. Build the model, and pass that.")
    if isinstance(module, torch.jit.ScriptModule):
        raise Error("A TorchScript module hides its layers. Capture the module that it was made from.")
    for each in module.modules():
        first = next(iter(inspect.signature(each.train).parameters.values()), None)
        if first and first.default is None and first.name != "mode":  # Ultralytics' starts a whole training run
            name = type(each).__name__
            raise Error(f"{name}.train does more than set a mode. Capture the network inside it. {_RUN} instead.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise Error("The module has lazy layers without weights yet. Call it once, and then capture it.")


def _marked_blocks(module: nn.Module, runner: Runner) -> tuple[str, ...]:
    """The modules that diffusers or transformers would checkpoint, as one pass with their switch on shows."""
    paths, marked = {id(each): name for name, each in module.named_modules()}, dict[str, None]()

    def spy(owner: nn.Module, block: Any, *arguments: Any, **keywords: Any) -> Any:
        marked[paths.get(id(block), paths[id(owner)])] = None
        return block(*arguments, **keywords)

    owners = [each for each in module.modules() if getattr(each, "gradient_checkpointing", None) is False]
    with ExitStack() as stack, suppress(Failed):
        for each in owners:
            switched = {"gradient_checkpointing": True, "_gradient_checkpointing_func": partial(spy, each)}
            stack.enter_context(patch.dict(vars(each), switched))
        if owners:
            _example(runner, "train")
    return tuple(marked)


def _takes_sequence_first(module: nn.Module, runner: Runner) -> bool:
    """Whether the first input's leading axes reach a layer with `batch_first=False` in the order that they have."""
    layers = {name for name, each in module.named_modules() if getattr(each, "batch_first", None) is False}
    for mode in MODES if layers else ():
        with suppress(Failed):
            example = _with_values(runner, mode, runner.examples.extents)[1]
            calls = (call for call in example.calls if "".join(call.scope[-1:]) in layers)
            read = (each.shape[:2] for call in calls for each in call.inputs[:1] if each and len(each.shape) == 3)
            given = example.inputs[0].shape[:2] if example.inputs else ()
            return len({*given}) == 2 and next(read, None) == given
    return False


class _Freedom(NamedTuple):
    """Axes that the module lets change together."""

    axes: tuple[str, ...]
    step: int
    sizes: list[Sizes]


def _programs(runner: Runner, mode: str) -> dict[str, ForwardPass]:
    """By precision. The simulator's rules follow a change of types, unless the module's own code deals in them."""
    settings, example = _example(runner, mode)
    freedoms, passes = [], []
    for group in runner.examples.groups:
        for step, sizes in other_sizes(group, example.sizes):
            if found := _alone(runner, settings, example, _Freedom(group, step, sizes)):
                freedoms.append(_Freedom(group, step, sizes))
                passes.append(found)
                break
    own = _program(runner, settings, example, freedoms, passes)
    if not example.depends_on_types:
        return dict.fromkeys((FULL, HALF, AUTOCAST), own)
    programs = {runner.as_stored: own}
    for precision in (FULL, HALF, AUTOCAST):
        if precision not in programs:
            with suppress(Failed):  # the model says so when that precision is asked for
                cast = settings._replace(precision=precision)
                first = runner.run(cast, example.sizes, differentiates=True)
                first.guesses += [each for each in example.guesses if each == _READS_VALUES]
                alone = [found for each in freedoms if (found := _alone(runner, cast, first, each))]
                if len(alone) == len(freedoms):
                    programs[precision] = _program(runner, cast, first, freedoms, alone)
    return programs


def _example(runner: Runner, mode: str) -> tuple[Settings, Pass]:
    """A batch of one is run as two where the module allows, since it looks like an axis that is broadcast."""
    sizes = runner.examples.extents
    if sizes.get("batch") == 1:
        with suppress(Failed):
            return _with_values(runner, mode, {**sizes, "batch": 2})
    return _with_values(runner, mode, sizes)


def _with_values(runner: Runner, mode: str, sizes: Sizes) -> tuple[Settings, Pass]:
    settings = Settings(mode, runner.as_stored, Answers())
    try:
        example = runner.run(settings._replace(is_example=True), sizes, differentiates=True)
    except Failed as failure:
        if not failure.needs_values:
            raise
        settings = settings._replace(answers=Answers())
        example = runner.run(settings._replace(is_example=True, computes_all=True), sizes, differentiates=True)
        example.guesses.append(_READS_VALUES)
    if not example.calls or not (example.answers or example.held):
        raise Failed("its own forward", Error("it returns no tensor that it computed. Return the output, or the loss"))
    return settings, example


def _alone(
    runner: Runner, settings: Settings, example: Pass, freedom: _Freedom
) -> tuple[Pass, list[Repetition]] | None:
    """A pass with only these axes changed, and the loops over them; None if the module does not run alike."""
    with suppress(Failed):
        other = runner.run(settings, {**example.sizes, **freedom.sizes[0]})
        if (loops := loops_over(freedom.axes, example, other)) is not None:
            return other, loops
    return None


def _ranks(observed: Pass) -> set[tuple[object, ...]]:
    return {(call.place, *(len(each.shape) for each in call.outputs[:1])) for call in observed.calls}


def _program(
    runner: Runner,
    settings: Settings,
    example: Pass,
    freedoms: Sequence[_Freedom],
    alone: Sequence[tuple[Pass, list[Repetition]]],
) -> ForwardPass:
    passes = [example, *(each for each, _ in alone)]
    for attempt in (1, 2) if freedoms else ():
        changed = {axis: extent for each in freedoms for axis, extent in each.sizes[attempt].items()}
        with suppress(Failed):
            other = runner.run(settings, {**example.sizes, **changed})
            if _ranks(example) <= _ranks(other):
                passes.append(other)
    if freedoms and len(passes) == len(alone) + 1:
        example.guesses.append("The module ran at few other sizes, so how its tensors follow them is not certain.")
    sites = {call.place[0] for call in example.calls}
    if any(call.place[0] not in sites for each in passes for call in each.calls):
        example.guesses.append("Calls that the module makes at other sizes, but not on the example, are left out.")
    axes = {name_of(path): each for path, each in runner.examples.axes.items()}
    axes |= {value.name: value.shape for value in example.inputs if value.name not in axes}
    free = {axis: each.step for each in freedoms for axis in each.axes}
    program = program_of(passes, axes, free, [loop for _, loops in alone for loop in loops])
    return replace(program, samples=runner.examples.by_sample([each.name for each in example.inputs], example.sizes))
