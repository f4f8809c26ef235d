import pytest


@pytest.fixture(autouse=True, scope="session")
def no_stored_profiles(tmp_path_factory):
    """Tests neither read nor write the user's own calibrations."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VRAMPLAN_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
