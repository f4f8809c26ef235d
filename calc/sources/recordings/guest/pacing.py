"""Shorten the run, end it when there is nothing more to see, and hand over what was recorded."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any
from weakref import ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import BatchSampler, DataLoader

from .patching import Function, patch
from .recorder import Recorder, label, label_weights

_BATCHES = (4, 32, 512)  # from each loader: the first, unless a run shows that it needs more
_LEAST_STEPS, _STEPS_AFTER_EVALUATING = 5, 2
_MOST_STEPS, _PATIENCE_EVENTS = 50, 250_000  # of waiting for an evaluation, or for the peak to repeat
_MOST_EVENTS = 1_000_000
_OTHER_FRAMEWORKS = ("tensorflow", "jax", "cupy", "cudf", "paddle", "onnxruntime", "tensorrt", "pycuda", "vllm")


class _Shortened:
    """A loader's own kind of sampler."""

    def __init__(self, sampler: Any, pacing: "Pacing") -> None:
        self._sampler, self._pacing = sampler, pacing

    def __len__(self) -> int:
        return self._pacing.length(len, self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._pacing.first_batches(iter, len, self._sampler)


class Pacing:
    def __init__(self, recorder: Recorder, pace: Mapping[str, Any], folder: Path) -> None:
        """`pace` is empty, or what the last run asked for."""
        self._recorder, self._folder, self._process = recorder, folder, os.getpid()
        self._batches: int = pace.get("batches", _BATCHES[0])
        self._whole_evaluations: bool = pace.get("whole_evaluations", False)
        self._leader: Callable[[], Any] = lambda: None  # the optimizer whose steps are counted
        self._peaks: list[int] = []  # of each step
        self._inference: list[int] = []  # products without gradients in each: a teacher's recur, an evaluation's don't
        self._shortened = self._cut_an_evaluation = False
        self._in_sampler = False  # one that draws from another gets all of it

    def install(self) -> None:
        torch.manual_seed(0)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        self._recorder.after_call = self._after_call
        atexit.register(self._write, "ended")

        @patch(DataLoader, "__init__")
        def new_loader(original: Function, loader: Any, *given: Any, **options: Any) -> None:
            original(loader, *given, **options)
            vars(loader).update(num_workers=0, pin_memory=False, timeout=0, persistent_workers=False)
            vars(loader).update(prefetch_factor=None, multiprocessing_context=None)

        lengths, batches, own = BatchSampler.__len__, BatchSampler.__iter__, vars(DataLoader)["_index_sampler"].fget
        patch(BatchSampler, "__len__")(self.length)
        patch(BatchSampler, "__iter__")(lambda _, sampler: self.first_batches(batches, lengths, sampler))

        def sampler_of(loader: Any) -> Any:
            kind = type(sampler := own(loader))
            is_left = getattr(kind, "__iter__", None) is BatchSampler.__iter__ or not hasattr(kind, "__len__")
            return sampler if is_left else _Shortened(sampler, self)

        DataLoader._index_sampler = property(sampler_of)  # type: ignore[assignment]

    def length(self, length_of: Function, sampler: Any) -> int:
        length: int = length_of(sampler)
        return length if self._in_sampler else min(length, self._batches)

    def first_batches(self, batches_of: Function, length_of: Function, sampler: Any) -> Iterator[Any]:
        if self._in_sampler:
            yield from batches_of(sampler)
            return
        length, backward_calls = _MOST_EVENTS, self._recorder.backward_calls
        with self._sampling():
            with suppress(TypeError, NotImplementedError):  # a stream has none
                length = length_of(sampler)
            batches = batches_of(sampler)
        self._shortened |= length > self._batches
        for index in count():
            with self._sampling():
                if (batch := next(batches, None)) is None:
                    return
            evaluates = self._recorder.backward_calls == backward_calls
            if index >= self._batches and not (evaluates and self._whole_evaluations):
                self._cut_an_evaluation |= evaluates
                return
            self._recorder.mark("batch", left=max(length - index - 1, 0))
            yield batch

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        self._in_sampler = True
        try:
            yield
        finally:
            self._in_sampler = False

    def _next_pace(self) -> dict[str, Any] | None:
        """For another run, where this one saw too little, or may have failed because its loaders were short."""
        error, pace = getattr(sys, "last_value", None), {"batches": self._batches}
        # A step may accumulate over more batches. `next(batches)` and `step % (len(loader) // 10)` count on more too.
        ran_out = isinstance(error, StopIteration | ZeroDivisionError)
        saw_no_steps = not error and len(self._peaks) < 2 and self._recorder.backward_calls > 0
        if self._shortened and (ran_out or saw_no_steps) and self._batches < _BATCHES[-1]:
            return {
                "batches": _BATCHES[_BATCHES.index(self._batches) + 1],
                "whole_evaluations": self._whole_evaluations,
            }
        if error and self._cut_an_evaluation and not self._recorder.refusal:  # a prediction for each label, say
            return pace | {"whole_evaluations": True}
        return None

    def _after_call(self) -> None:
        if len(self._recorder.events) > _MOST_EVENTS:
            self._stop("too long")

    def _before_step(self, optimizer: Any, *_: object) -> None:
        self._recorder.in_optimizer = True
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            label(parameter.grad, "gradients")

    def _after_step(self, optimizer: Any, *_: object) -> None:
        recorder = self._recorder
        recorder.in_optimizer = False
        for state in optimizer.state.values():
            for each in state.values() if isinstance(state, dict) else ():
                label(each, "optimizer")
        if self._leader() is None:  # the first, or the first of a later stage
            self._leader = ref(optimizer)
        if optimizer is not self._leader():
            return
        recorder.mark("step")
        self._peaks.append(recorder.peak_bytes)
        self._inference.append(recorder.inference_calls)
        recorder.peak_bytes, recorder.inference_calls = recorder.live_bytes, 0
        if len(self._peaks) < _LEAST_STEPS:
            return
        evaluated = max(self._inference[1:-_STEPS_AFTER_EVALUATING]) > min(self._inference)
        repeats = self._peaks[-1] <= max(self._peaks[:-1])
        if evaluated and repeats:
            self._stop("repeated")
        if len(self._peaks) >= _MOST_STEPS or len(recorder.events) > _PATIENCE_EVENTS:
            self._stop("waited")

    def _stop(self, ending: str) -> None:
        """At once, so that none of the script's handlers saves or uploads anything."""
        self._write(ending)
        os._exit(0)

    def _write(self, ending: str) -> None:
        if os.getpid() != self._process:  # a fork
            return
        recorder, events = self._recorder, self._recorder.events.copy()
        for each in gc.get_objects():
            if issubclass(type(each), torch.nn.Module):
                label_weights(each)
        matmul = torch.backends.cuda.matmul
        settings = {  # once the newer switch is set, PyTorch refuses to read the older
            "tf32": matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32,
            "cudnn_benchmark": bool(torch.backends.cudnn.benchmark),
        }
        allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
        run = {
            "torch_version": str(torch.__version__), "ending": ending, "lines": [*recorder.lines.numbers],
            "guessed_lines": [*recorder.guessed_lines], "other_frameworks": self._other_frameworks(),
            "expandable_segments": "expandable_segments:True" in allocator.replace(" ", ""),
            **settings, **recorder.settings,
            "storages": [each or {"bytes": 0} for each in recorder.storages], "events": events,
            "calls": [_described(*call) for call in recorder.calls],
        }  # fmt: skip
        report = {"run": run, "refusal": recorder.refusal, "next_pace": self._next_pace()}
        (self._folder / f"{self._process}.json").write_text(json.dumps(report))
        sys.stdout.flush()
        sys.stderr.flush()

    def _other_frameworks(self) -> list[str]:
        """Those that the user's own code imports. Libraries import them for other reasons."""
        found = set()
        for module in [*sys.modules.values()]:
            names = getattr(module, "__dict__", {})
            file = names.get("__file__")  # the script's is gone once it has ended
            if names.get("__name__") == "__main__" or (
                isinstance(file, str) and self._recorder.lines.file_name(file)[1]
            ):
                homes = (each.__name__ if type(each) is type(sys) else type(each).__module__ for each in names.values())
                found |= {str(home).partition(".")[0] for home in homes}
        return sorted(found.intersection(_OTHER_FRAMEWORKS))


def _described(operator: str, inputs: Any, outputs: Any, options: Any) -> dict[str, Any]:
    def layout(x: Any) -> Any:
        return {"shape": x.shape, "strides": x.strides, "dtype": str(x.dtype).removeprefix("torch.")} if x else None

    return {
        "operator": operator, "names": [name for name, _ in inputs], "inputs": [layout(x) for _, x in inputs],
        "outputs": [layout(x) for x in outputs], "options": dict(options),
    }  # fmt: skip
