import pytest

from calc.graph import example


@pytest.fixture(scope="session")
def resnet():
    return example("resnet18")


@pytest.fixture(scope="session")
def bert():
    return example("bert_base")
