"""The real command, and what the page starts on, on the kinds of machine that people have."""

from functools import cache

import pytest

from calc.core.units import MIB
from calc.devices import local_cards
from calc.ui import controls, own_card
from calibrate.children import Children
from calibrate.messages import Task
from tests import drycuda
from tests.calibration.machine import QUICK, Machine

pytestmark = pytest.mark.frameworks

WINDOWS = {"desktop": 1, "others_mib": 2970, "busy_percent": 7, "hide_process_memory": 1}
# The card, what is planted, and the MiB that it has.
MACHINES = {
    "WSL2": ("3070", {"wsl": 1, "desktop": 1, "others_mib": 1200}, 8192),
    "a MIG slice in a container": ("mig", {"pid_shift": 100_000}, 19968),
    "a Windows desktop": ("3070", WINDOWS, 8192),
    "a driver without the _v3 calls": ("t4", {"old_nvml": 1}, 15360),
}


def cards_on_the_page():
    return [(card.total_bytes, own_card.settings_for(card)) for card in local_cards()]


@pytest.mark.parametrize(("card", "plants", "total_mib"), MACHINES.values(), ids=MACHINES)
def test_the_card_is_seen_and_its_context_recovered(tmp_path, card, plants, total_mib):
    ((total_bytes, settings),) = drycuda.call(cards_on_the_page, cards=[card], **plants)
    assert total_bytes == total_mib * MIB
    assert 0.95 * total_bytes < controls.BUDGET.read(settings[own_card.STARTING_BUDGET]) <= total_bytes

    with Machine(tmp_path, cards=[card], context_mib=777, **plants) as machine:
        status, _, errors = machine.calibrate(*QUICK)

    assert status == 0, errors
    (profile,) = machine.profiles().values()
    assert profile.used and profile.device.total_bytes == total_bytes
    assert [terms.context_bytes for terms in profile.modes.values()] == [777 * MIB] * 2


def test_a_card_that_is_too_old_for_cudnn_costs_only_itself(tmp_path):
    with Machine(tmp_path, cards=["1080ti", "4090"]) as machine:
        status, _, errors = machine.calibrate(*QUICK)

    assert (status, list(machine.profiles())) == (1, [("drycuda RTX 4090", "pytorch")])
    (complaint,) = (line for line in errors.splitlines() if "not calibrated" in line)
    assert "1080 Ti" in complaint and "a build that supports this card" in complaint and "driver" not in complaint


def prepare():
    """What the worker of PyTorch 2.3 did before it forked: count the cards, and keep the count."""
    import torch

    torch.cuda.device_count = cache(torch.cuda.device_count)
    torch.cuda.device_count()


def visible_cards():
    import torch

    yield [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def what_children_see():
    settings = [{}, *({"CUDA_VISIBLE_DEVICES": card.uuid} for card in local_cards())]
    with Children() as children:
        return [children.call(Task("tests.calibration.test_machines:visible_cards", (), each)) for each in settings]


def test_each_child_sees_only_its_card_even_where_pytorch_keeps_its_count():
    t4, rtx = "drycuda T4", "drycuda RTX 4090"
    assert drycuda.call(what_children_see, cards=["t4", "4090"]) == [[t4, rtx], [t4], [rtx]]
