import pytest

from radedge.outputs.worklist import write_worklist
from support.browser import Tab, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def tab(browser):
    return Tab(browser)


@pytest.fixture
def show(tab, tmp_path):
    """Opens a worklist. Whatever the test then does, the page must stay quiet and inside its folder."""
    visits = iter(range(99))

    def visit(run, lines, name=None):
        with (path := tmp_path / (name or f"report{next(visits)}.html")).open("wb") as file:
            write_worklist(file, {"id": tmp_path.name, **run}, iter(lines))
        return tab.visit(path)

    yield visit
    assert tab.errors == []
    assert all(url.startswith(tmp_path.as_uri() + "/") for url in tab.requests)
