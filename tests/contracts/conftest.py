"""One suite for every backend. A test names the fixture for the backends that it can afford."""

import pytest

PALLAS = pytest.param("pallas", marks=pytest.mark.gpu)


@pytest.fixture(params=["xla", "interpret", PALLAS])
def backend(request):
    return request.param


@pytest.fixture(params=["xla", pytest.param("interpret", marks=pytest.mark.slow), PALLAS])
def any_backend(request):
    """For cases that only `make test-all` interprets."""
    return request.param


@pytest.fixture(params=["xla", PALLAS])
def compiled_backend(request):
    """For large, repeated or minor cases: the interpreter takes seconds for each call."""
    return request.param
