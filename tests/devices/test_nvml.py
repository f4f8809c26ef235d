"""Drivers that the test double doesn't imitate. tests/calibration runs the gateway on the double."""

import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from calc.core.errors import Error
from calc.devices import local_cards
from calc.devices.nvml import Holder, read_card


def raising(error):
    def query(*arguments):
        raise error()

    return query


@pytest.fixture
def driver(monkeypatch):
    def memory(handle, version=None):
        return SimpleNamespace(total=100, free=70, reserved=10)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: f"GPU-{index}",
        "nvmlDeviceGetUUID": lambda handle: handle,
        "nvmlDeviceGetName": lambda handle: "Invented X1",
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetUtilizationRates": raising(pynvml.NVMLError_NotSupported),
        "nvmlDeviceGetComputeMode": lambda handle: 3,
        "nvmlDeviceGetComputeRunningProcesses": raising(pynvml.NVMLError_FunctionNotFound),
        "nvmlDeviceGetGraphicsRunningProcesses": raising(pynvml.NVMLError_NoPermission),
    }
    fake = SimpleNamespace(**vars(pynvml) | answers)
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    return fake


def test_what_the_driver_does_not_tell_is_none_and_its_own_share_is_not_used(driver):
    card = local_cards()[0]
    assert (card.used_bytes, card.utilisation, card.holders, card.exclusive) == (20, None, (), True)


def test_desktop_programs_are_not_jobs_and_zero_bytes_means_unknown(driver):
    desktop, job = SimpleNamespace(pid=5, usedGpuMemory=None), SimpleNamespace(pid=6, usedGpuMemory=0)
    driver.nvmlDeviceGetComputeRunningProcesses = lambda handle: [desktop, job]
    driver.nvmlDeviceGetGraphicsRunningProcesses = lambda handle: [desktop]
    assert local_cards()[0].holders == (Holder(6, None),)


def test_a_card_with_unified_memory_has_the_hosts(driver):
    driver.nvmlDeviceGetMemoryInfo = raising(pynvml.NVMLError_NotSupported)
    assert local_cards()[0].total_bytes == psutil.virtual_memory().total


def test_a_card_whose_memory_is_forbidden_is_not_given_the_hosts(driver):
    driver.nvmlDeviceGetMemoryInfo = raising(pynvml.NVMLError_NoPermission)
    assert local_cards() == ()


def test_a_lost_card_does_not_hide_the_other(driver):
    driver.nvmlDeviceGetHandleByIndex = lambda index: "GPU-1" if index else raising(pynvml.NVMLError_GpuIsLost)()
    assert [card.uuid for card in local_cards()] == ["GPU-1"]


def test_a_slice_of_a_card_is_found_by_its_bare_uuid(driver):
    missing = raising(pynvml.NVMLError_NotFound)
    driver.nvmlDeviceGetHandleByUUID = lambda uuid: uuid if uuid == "MIG-7" else missing()
    assert read_card("7").uuid == "MIG-7"
    with pytest.raises(Error, match="knows no card 8"):
        read_card("8")


def test_without_a_driver_there_are_no_cards(driver):
    driver.nvmlInit = raising(pynvml.NVMLError_DriverNotLoaded)
    assert local_cards() == ()
