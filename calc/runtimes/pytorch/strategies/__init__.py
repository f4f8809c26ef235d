"""The ways to use the GPUs. Each gives one strategy for every kind of GPU that holds something different."""

from collections.abc import Mapping

from calc.runtimes.pytorch.strategies.data_parallel import DataParallel, Replica
from calc.runtimes.pytorch.strategies.distributed import DistributedDataParallel, ShardedOptimizer
from calc.runtimes.pytorch.strategies.fully_sharded import FullySharded, ShardedGradients
from calc.runtimes.pytorch.strategies.single import Strategy
from calc.runtimes.pytorch.strategies.split import SplitByLayers

STRATEGIES: Mapping[str | None, tuple[type[Strategy], ...]] = {
    None: (Strategy,),
    "data-parallel": (DataParallel, Replica),
    "ddp": (DistributedDataParallel,),
    "zero1": (ShardedOptimizer,),
    "zero2": (ShardedGradients,),
    "fsdp": (FullySharded,),
    "split": (SplitByLayers,),
}
