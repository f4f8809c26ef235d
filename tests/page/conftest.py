import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No profiles, and no card in this machine."""
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path))
    for module in ("calc.ui.page", "calc.ui.views.calibration"):
        monkeypatch.setattr(f"{module}.local_cards", lambda: ())
    return tmp_path


@pytest.fixture
def visit(site):
    """Opens one tab on the `site` of the module that asks."""
    from tests.page import browser  # only browser tests need Playwright

    address, context = site
    page = context.new_page()
    yield lambda **settings: browser.visit(page, address, **settings) or page
    page.close()
