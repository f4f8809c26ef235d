"""A file can't exhaust the host: these run in a process with a cap on its memory and time."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from calc.core.errors import Error
from calc.sources.onnx.limits import MOST_FOLDED_BYTES
from tests.graph.graphs import model, shape, sized

HEADROOM = 400 << 20
HUGE = np.array(10**15)


def huge_values_are_not_made():
    numbers = {"zero": np.array(0), "one": np.array(1), "huge": HUGE, "extents": np.array([10**8, 10**7])}
    loaded = model(
        """g (float[1] x) => (y) {
            y = Range(zero, huge, one)  filled = ConstantOfShape(extents)  wide = Expand(one, extents)
            cell = Constant<value = int64[1, 1] {1}>()  tiled = Tile(cell, extents)
            pads = Concat<axis = 0>(extents, extents)  padded = Pad(cell, pads)  parts = SplitToSequence(y)
            hot = OneHot(one, huge, extents) }""",
        **numbers,
    )
    found = sized(loaded).tensors
    assert found["y"].shape == found["hot"].shape == (10**15,)
    assert found["filled"].shape == found["wide"].shape == found["tiled"].shape == (10**8, 10**7)


def doubling_ends_in_an_error():
    doubled = " ".join(f"t{at + 1} = Concat<axis = 0>(t{at}, t{at})" for at in range(80))
    with pytest.raises(Error, match="impossible shape"):
        sized(model(f"g (float[1] x) => (t80) {{ {doubled} }}", t0=np.array([1])))


def folded_values_are_bounded_in_all():
    added = " ".join(f"t{at + 1} = Add(t{at}, t0)" for at in range(8000))
    found = sized(model(f"g (float[1] x) => (t8000) {{ {added} }}", t0=np.arange(1024))).tensors
    assert sum(each.value.nbytes for each in found.values() if each.value is not None) < 1.01 * MOST_FOLDED_BYTES


def an_endless_loop_is_not_run():
    loaded = model(
        """g (float[3] x) => (y) { y = Loop<body = b (int64 i, bool c, float[3] s) => (d, t) {
            d = Identity(c)  t = Relu(s) }>(huge, "", x) }""",
        huge=HUGE,
    )
    assert shape(loaded) == (3,)


def nested_branches_take_linear_time():
    inner = "r0 = Relu(x)"
    for at in range(25):
        inner = f"r{at + 1} = If<then_branch = t () => (r{at}) {{ {inner} }}, else_branch = e () => (e{at}) {{ e{at} = Relu(x) }}>(c)"  # noqa: E501
    assert shape(model(f"g (float[3] x, bool c) => (r25) {{ {inner} }}"), "r25") == (3,)


def run_capped():
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + HEADROOM,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    huge_values_are_not_made()
    doubling_ends_in_an_error()
    folded_values_are_bounded_in_all()
    an_endless_loop_is_not_run()
    nested_branches_take_linear_time()


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_hostile_graphs_stay_within_the_caps():
    command = [sys.executable, "-c", "from tests.graph.test_limits import run_capped; run_capped()"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
