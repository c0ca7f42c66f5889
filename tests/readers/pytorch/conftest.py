import pytest

from layerscope._readers.pytorch import reading


@pytest.fixture
def shapes_only(monkeypatch):
    """Fails the test if a model has to be run for real."""

    def refuse(loaded, obstacle, *rest):
        raise AssertionError(f"{loaded.name} was run for real") from obstacle

    monkeypatch.setattr(reading, "_read_by_running", refuse)


def pytest_itemcollected(item):
    # Quantisation and TorchScript, which users still have, warn that they are deprecated.
    item.add_marker(
        pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
    )
