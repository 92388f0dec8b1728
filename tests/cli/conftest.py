import jax
import pytest

from jmoe import cli


@pytest.fixture
def command(capsys):
    def command(*arguments, status=0):
        found = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return dict(line.split(maxsplit=1) for line in out.splitlines()) | {"stderr": err}

    return command


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """The commands compile whole layers, whose speed no test here looks at."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
