"""The combine on a card that holds few of the experts."""

import jax
import numpy as np
import pytest

import jmoe
from jmoe.pallas.routing import combine
from tests.layers import assert_forward, assert_same_bits, call, make_case

GPU = [pytest.mark.gpu, pytest.mark.memcheck]


@pytest.mark.parametrize(
    ("backend", "tokens", "width", "top_k"),
    [
        ("interpret", 5, 72, 3),
        pytest.param("pallas", 77, 1032, 3, marks=GPU),
        pytest.param("pallas", 77, 4608, 10, marks=GPU),
    ],
)
def test_skipping_other_cards_choices_changes_no_bit(backend, tokens, width, top_k, monkeypatch):
    """The first token has no expert here, and the second has all of its experts here."""
    ids = np.random.default_rng(0).integers(-1, 8, (tokens, top_k))
    ids[0], ids[1] = 7, np.arange(top_k) % 2 + 2
    case = make_case(tokens, model=width, hidden=64, count=2, router=jmoe.Router(1)).routed(ids)
    case = case._replace(expert_map=np.int32([-1, -1, 1, 0, -1, -1, -1, -1]))

    def run(least):
        monkeypatch.setattr(combine, "_MANY_ELEMENTS", least)
        jax.clear_caches()
        text = str(jax.make_jaxpr(lambda case: call(case, backend=backend))(case))
        return call(case, backend=backend), text.count("cond[")

    (plain, few), (skipping, more) = run(2**40), run(0)
    assert more > few
    assert_forward(skipping, case)
    assert_same_bits(skipping, plain)
