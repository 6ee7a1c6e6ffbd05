import pytest

from .catalog import ENTRIES, FAMILIES


@pytest.fixture(params=ENTRIES)
def name(request):
    """Runs a test once per transformation."""
    return request.param


@pytest.fixture(params=FAMILIES)
def family(request):
    """Runs a test once per family of transformations."""
    return request.param
