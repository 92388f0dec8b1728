import pytest

from jmoe.backends import BACKENDS
from jmoe.tuning import folders, runner
from tests.tuning.toys import ScriptedRunner, Toy, ToyBackend


@pytest.fixture(autouse=True)
def no_user_folder(monkeypatch):
    monkeypatch.delenv(folders.VARIABLE, raising=False)


@pytest.fixture
def candidates(monkeypatch):
    """Installs the backend "toy". Calling this sets its candidates, the heuristic's first."""

    def install(*tactics):
        monkeypatch.setitem(BACKENDS, "toy", ToyBackend(tactics))

    install(Toy(1), Toy(2), Toy(3))
    return install


@pytest.fixture
def clock(candidates):
    """Tuning is timed by this runner, under which Toy(2) is the fastest until `cost` is set."""
    scripted = ScriptedRunner()
    scripted.cost = lambda tactic, tokens: 0.5 if tactic == Toy(2) else 1.0
    with runner.provided_by(lambda backend: scripted):
        yield scripted
