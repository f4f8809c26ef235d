"""The simulation holds what the real ONNX Runtime holds on the test double, after loading and after each run."""

import pytest

from calc.scenario import Scenario
from tests.onnxruntime_sim import graphs
from tests.onnxruntime_sim.compare import measured, simulated
from tests.onnxruntime_sim.real import STRATEGIES

pytestmark = pytest.mark.frameworks

SEEDS = range(18)
SHAPES = {graphs.TOKENS: (8, 128, 64), graphs.IMAGE: (16, 8, 64, 64), graphs.FIXED_IMAGE: (16, 8, 64, 64)}
WORKSPACE = 2  # times a convolution's largest tensor


def planted(call):
    return WORKSPACE * max(call.tensor_bytes)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    pytest.importorskip("onnxruntime")
    folder = tmp_path_factory.mktemp("graphs")
    files = {seed: (graphs.random_graph(folder / f"{seed}.onnx", seed), {"x": (700, 256)}) for seed in SEEDS}
    for name, (inputs, *rest) in graphs.HABITS.items():
        shapes = {"x": SHAPES[inputs]} if inputs in SHAPES else {}
        files[name] = graphs.save(folder / f"{name}.onnx", inputs, *rest), shapes
    cases = {
        (name, allocator): (path, Scenario(allocator=allocator, shapes=shapes))
        for name, (path, shapes) in files.items()
        for allocator in STRATEGIES
    }
    truths = measured(cases.values(), conv_workspace=WORKSPACE)
    return {key: (simulated(*case, planted), truth) for (key, case), truth in zip(cases.items(), truths, strict=True)}


@pytest.mark.parametrize("allocator", STRATEGIES)
@pytest.mark.parametrize("name", [*graphs.HABITS, *SEEDS])
def test_reserved(runs, name, allocator):
    ours, truth = runs[name, allocator]
    assert ours.reserved == truth.reserved


@pytest.mark.parametrize("allocator", STRATEGIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_order_and_bytes_at_each_kernel(runs, seed, allocator):
    ours, truth = runs[seed, allocator]
    allocating = {kernel.name for kernel in ours.kernels}
    assert ours.kernels == [kernel for kernel in truth.kernels if kernel.name in allocating]
