"""transformers' `from_pretrained` onto one GPU, and PEFT's `prepare_model_for_kbit_training` after it."""

from functools import lru_cache
from math import prod

from calc.core.dtypes import FLOAT32, UINT8, DType
from calc.network.layers import ParameterOrBuffer
from calc.runtimes.pytorch.module import Module
from calc.runtimes.pytorch.tensor import Tensor, empty
from calc.runtimes.pytorch.weights import packed_bytes
from calc.traces.events import Part


def from_pretrained(module: Module) -> None:
    process, stored = module.process, module.architecture.state_dict
    adapters = [name for name in stored if ".lora_" in name]
    names = sorted(stored.keys() - {*adapters}, key=_natural_order)
    # float32 beside quantised weights: the checkpoint is loaded in half precision, and PEFT widens the rest.
    widens = process.float_type == FLOAT32 and module.loads_in_half and any(each.quantised for each in stored.values())
    loaded_as = process.half_type if widens else process.float_type
    _warm_up(module, loaded_as)
    narrow: dict[str, Tensor] = {}
    for name in module.each(names):
        _source = _from_checkpoint(module, stored[name], loaded_as)
        if stored[name].expands:  # in the first pass, really, but that adds little to the weights
            narrow[name] = empty(process, (packed_bytes(stored[name]),), UINT8)
        elif widens and not stored[name].quantised:
            narrow[name] = empty(process, stored[name].shape, loaded_as)
        else:
            module.load(name)
        del _source
    for name in module.each([*narrow]):
        module.load(name)
        del narrow[name]
    for name in module.each(adapters):
        module.load(name)
    process.empties_cache |= widens


def _warm_up(module: Module, dtype: DType) -> None:
    """One request as large as all the weights, so that they are cut from one segment. It shrinks to what is free."""
    process, types = module.process, module.types._replace(float_type=dtype)
    loaded = (each for name, each in module.network.architecture.state_dict.items() if ".lora_" not in name)
    weights = (((packed_bytes(each),), UINT8) if each.expands else types.of(each) for each in loaded)
    number = process.allocate(sum(dtype.bytes_for(prod(shape)) for shape, dtype in weights), Part.WEIGHTS, 0)
    process.buffers.optional.add(number)
    process.free(number, 0)


def _from_checkpoint(module: Module, stored: ParameterOrBuffer, dtype: DType) -> list[Tensor]:
    """What the weight is made from on the card, unless it is only copied there."""
    process = module.process
    if stored.quantised and not module.architecture.prequantised:
        return [empty(process, stored.shape, dtype)]
    if stored.expands or not stored.merged_from:
        return []
    part, dtype = (prod(stored.shape) // stored.merged_from,), module.types.of(stored)[1] if stored.quantised else dtype
    pieces = [empty(process, part, dtype) for _ in range(stored.merged_from)]
    # The experts of each kind are stacked, and the stacks are concatenated.
    return pieces if len(pieces) == 1 else [pieces.pop().result_like() for _ in range(len(pieces))]


@lru_cache(maxsize=4096)
def _natural_order(name: str) -> tuple[str, ...]:
    """layers.2 comes before layers.10."""
    return tuple(part.zfill(9) if part.isdigit() else part for part in name.split("."))
