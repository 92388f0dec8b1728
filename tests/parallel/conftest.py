import jax
import pytest


@pytest.fixture(autouse=True)
def on_the_cpu(request):
    device = None if request.node.get_closest_marker("gpu") else jax.devices("cpu")[0]
    with jax.default_device(device):
        yield
