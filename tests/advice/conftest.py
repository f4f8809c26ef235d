import pytest

from calc.graph import example


@pytest.fixture(autouse=True)
def no_profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def resnet():
    return example("resnet18")


@pytest.fixture(scope="session")
def bert():
    return example("bert_base")
