"""The ways to use several GPUs, each a variation on the job."""

from calc.simulate.pytorch.job import Job
from calc.simulate.pytorch.parallel.data_parallel import DataParallel
from calc.simulate.pytorch.parallel.distributed import DistributedDataParallel, ShardedOptimizer
from calc.simulate.pytorch.parallel.fully_sharded import FullySharded, ShardedGradients
from calc.simulate.pytorch.parallel.split import SplitByLayers

JOBS: dict[str | None, type[Job]] = {
    None: Job,
    "data-parallel": DataParallel,
    "ddp": DistributedDataParallel,
    "zero1": ShardedOptimizer,
    "zero2": ShardedGradients,
    "fsdp": FullySharded,
    "split": SplitByLayers,
}
