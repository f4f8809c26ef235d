"""What a data set takes in the host's memory, which people often mistake for the GPU's."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from math import prod

from calc.core.dtypes import FLOAT64, INT64
from calc.core.errors import Error
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.network.model import Model
from calc.network.shapes import TensorInfo
from calc.runtimes.registry import at_sizes
from calc.scenario import Scenario

_ON_INDICES = ("cross-entropy", "dice-cross-entropy")
_MULTIPLIERS = {"": 1, "k": 10**3, "thousand": 10**3, "m": 10**6, "million": 10**6, "b": 10**9, "billion": 10**9}


@dataclass(frozen=True)
class DatasetMemory:
    samples: int
    sample_bytes: int  # of one sample's inputs, in the types that the model takes
    host_bytes: int
    notes: tuple[Note, ...]

    @property
    def sentence(self) -> str:
        size = f"{format_bytes(self.host_bytes)} of host memory"
        many = f"{self.samples:,} samples take {size} if they are loaded at once."
        taken = f"1 sample takes {size}." if self.samples == 1 else many
        return f"{taken} A data set's size uses no GPU memory: only one batch is on the card."


def sample_count(typed: int | str) -> int:
    samples = _count(typed) if isinstance(typed, str) else typed
    if not 1 <= samples <= 10**15:
        raise Error(f"samples can't be {samples:,}. Give the number of samples in the data set.")
    return samples


def dataset_memory(model: Model, scenario: Scenario, samples: int | str) -> DatasetMemory:
    samples = sample_count(samples)
    graph = at_sizes(model, scenario)
    batch = graph.sizes.batch or 1
    inputs = [graph.tensors[name] for name in graph.inputs if name not in graph.cache_inputs]
    if not inputs:
        raise Error(f"{model.name} has no inputs that tell what one sample is. Give the model itself, not a recording.")
    sample_bytes = sum(tensor.bytes for tensor in inputs) // batch
    floats = sum(prod(tensor.shape) for tensor in inputs if tensor.dtype.floating) // batch
    notes = []
    if floats:
        doubles = format_bytes(FLOAT64.bytes_for(floats * samples))
        as_bytes = f", and as 8-bit pixels {format_bytes(floats * samples)}" if graph.sizes.image else ""
        they_take = "it takes" if samples == 1 else "they take"
        notes.append(Note(f"As float64, which NumPy and pandas default to, {they_take} {doubles}{as_bytes}."))
    if scenario.training and graph.outputs:
        notes += _on_targets(inputs, graph.tensors[graph.outputs[0]], scenario.loss, batch, samples)
    notes.append(Note("A process that fills the host's memory is killed with exit code 137. Read the data in batches."))
    return DatasetMemory(samples, sample_bytes, sample_bytes * samples, tuple(notes))


def _on_targets(
    inputs: Sequence[TensorInfo], output: TensorInfo, loss: str | None, batch: int, samples: int
) -> Iterator[Note]:
    """Cross-entropy takes one index where the output has a score for each class."""
    shape = output.shape
    if not shape or loss == "none":  # a module that returns its loss has its targets among its inputs
        return
    classes = shape[-1 if len(shape) == 3 else 1] if len(shape) > 1 else 1
    whole = format_bytes(output.bytes // batch * samples)
    if classes < 2 or not (loss is None or loss in _ON_INDICES):
        yield Note(f"Targets as large as the output would add {whole}.")
        return
    indices = format_bytes(INT64.bytes_for(prod(shape) // classes // batch * samples))
    if len(shape) == 3 and any(each.shape == shape[:2] and not each.dtype.floating for each in inputs):
        yield Note(f"The targets are token ids, which add {indices} if they are stored apart from the inputs.")
    else:
        yield Note(f"Targets add {indices} as class indices, or {whole} if they are as large as the output.")


def _count(typed: str) -> int:
    """`3000000`, `3,000,000`, `3e6`, `3M` or `3 million`."""
    text = re.sub(r"[_\s]|,(?=\d{3}(\D|$))", "", typed.lower()).replace(",", ".")
    if re.fullmatch(r"\d{1,3}(\.\d{3}){2,}", text):
        text = text.replace(".", "")
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?(?:e\d{1,2})?)([a-z]*)", text)
    count = Decimal(match[1]) * _MULTIPLIERS[match[2]] if match and match[2] in _MULTIPLIERS else None
    if count is None or count != int(count) or re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise Error(f"{typed!r} is not a clear number of samples. Write it like 3000000 or 3M.")
    return int(count)
