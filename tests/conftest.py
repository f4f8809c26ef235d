import re

import pytest

_NOT_QUICK = ("frameworks", "browser", "slow")  # the marks that pyproject.toml describes
_MARKS_THE_FILE = re.compile(rf"^(pytestmark = .*\bmark\.({'|'.join(_NOT_QUICK)})|import torch)\b", re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=f"leave out the tests marked {', '.join(_NOT_QUICK)}")


def pytest_configure(config):
    if config.option.quick:
        config.option.markexpr = f"not ({' or '.join(_NOT_QUICK)})"


def pytest_ignore_collect(collection_path, config):
    """A marked file is told by its text, since importing it may need what is not installed."""
    if config.option.quick and collection_path.match("test_*.py"):
        return bool(_MARKS_THE_FILE.search(collection_path.read_text(encoding="utf-8"))) or None
    return None


@pytest.fixture(autouse=True, scope="session")
def no_stored_profiles(tmp_path_factory):
    """Tests neither read nor write the user's own calibrations."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VRAMPLAN_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
