from itertools import product

import pytest

from calc.core.units import GIB, MIB
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.workspace import shipped_rules
from calc.devices.profiles.measured_spaces import MeasuredWorkspaces
from calc.devices.profiles.records import Run
from calibrate.fit import Observation, fit_points
from calibrate.messages import Probe
from calibrate.probes import measured, probe_batches


def point(model, simulated_mib, process_mib, reserved_mib=None):
    sizes = {"process_bytes": process_mib * MIB, "reserved_bytes": reserved_mib and reserved_mib * MIB}
    return Observation(
        Run(model=model, mode="train", precision="fp32", batch=1, source="process", **sizes), simulated_mib * MIB, 0
    )


def test_one_odd_model_leaves_the_terms_alone_and_widens_the_range():
    usual = [point(str(size), size, 500 + size * 11 // 10, size * 11 // 10) for size in (100, 200, 400, 800)]
    terms, after = fit_points([*usual, point("odd", 1000, 1960, 1400)], least_margin=0.02)

    assert (terms.context_bytes, terms.factor) == (500 * MIB, 1.1)
    assert (terms.above.context_bytes, terms.above.of_reserved) == (60 * MIB, 0.3)
    assert (terms.below.context_bytes, terms.below.of_reserved) == (0, 0.02)
    assert after[-1] == 1600 * MIB


def test_a_model_has_no_say_in_its_own_prediction():
    many = [point("many", size, 500 + 2 * size, 2 * size) for size in range(100, 110)]
    terms, after = fit_points(many + [point(name, 100, 600, 100) for name in "abc"], least_margin=0)
    assert (terms.factor, after[0]) == (2, 600 * MIB)


def test_on_the_host_the_base_comes_from_the_line_and_the_range_covers_every_miss():
    points = [point(str(size), size, 600 + size * 3 // 2) for size in (100, 200, 400, 600, 800)]
    terms, _ = fit_points([*points, point("odd", 300, 1260)], least_margin=0)

    assert (terms.context_bytes, terms.factor) == (600 * MIB, 1.5)
    assert 1050 * MIB + terms.above.margin().bytes_for(300 * MIB, 0) == pytest.approx(1260 * MIB, rel=0.001)


LAWS = {
    "none": lambda call, x, w, y: 0,
    "the largest tensor": lambda call, x, w, y: 1.5 * max(x, w, y),
    "a change of layout": lambda call, x, w, y: x + w + y,
    "by direction": lambda call, x, w, y: {"forward": y, "input-gradient": 0, "weight-gradient": x + 9 * w}[call[0]],
    "by groups and precision": lambda call, x, w, y: (call.groups == 1) * call.element_bytes * x,
    "by kernel": lambda call, x, w, y: {1: 0, 3: 2.25 * (x + y)}.get(call.weight[-1], x),
}
UNSEEN = [
    ((48, 96, 75, 75), (160, 96, 3, 3), (48, 160, 75, 75), 1, (1, 1)),
    ((20, 3, 300, 500), (80, 3, 7, 7), (20, 80, 150, 250), 1, (2, 2)),
    ((64, 2048, 10, 10), (512, 2048, 1, 1), (64, 512, 10, 10), 1, (1, 1)),
    ((64, 144, 56, 56), (144, 1, 3, 3), (64, 144, 28, 28), 144, (2, 2)),
    ((32, 256, 28, 28), (256, 8, 3, 3), (32, 256, 28, 28), 32, (1, 1)),
]


@pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)
@pytest.mark.parametrize(("free_gib", "quick"), [(2, True), (180, False)])
def test_workspaces_carry_over_to_convolutions_that_were_not_probed(law, free_gib, quick):
    directions = dict.fromkeys(("forward", "input-gradient", "weight-gradient"), 0)
    probes = [probe for batch in probe_batches(free_gib * GIB, quick) for probe in batch]
    calls = [measured(probe, directions).calls() for probe in probes]
    assert max(sum(each[0][0].tensor_bytes) for each in calls) < free_gib * GIB / 8

    sizes = [{call.direction: int(law(call, *call.tensor_bytes)) for call, _ in each} for each in calls]
    workspaces = MeasuredWorkspaces([*map(measured, probes, sizes)], shipped_rules((8, 6)))

    for direction, shapes, element_bytes in product(directions, UNSEEN, (2, 4)):
        call = Convolution(direction, *shapes, (1, 1), element_bytes)
        assert workspaces(call) == pytest.approx(law(call, *call.tensor_bytes), abs=0.03 * sum(call.tensor_bytes))


def test_a_fixed_workspace_on_tiny_layers_is_not_carried_to_large_ones():
    tiny = [Probe(1, channels, channels, 7, 1, 1, 1, 1, 4) for channels in (4, 8, 16, 32, 64)]
    workspaces = MeasuredWorkspaces([measured(each, {"forward": 16 * MIB}) for each in tiny], lambda call: 7)
    assert workspaces(Convolution("forward", *UNSEEN[2], (1, 1), 4)) == 7
