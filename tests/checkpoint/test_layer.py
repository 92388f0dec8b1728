"""A `Layer` that is put together by hand."""

import dataclasses

import numpy as np
import pytest

import jmoe
from tests.layers import make_case, normal

T, D, E = 6, 200, 6
CASE = make_case(T, model=D, hidden=8, count=E, dtype="float32")
ROUTER_WEIGHT = normal(np.random.default_rng(1), (E, D), scale=D**-0.5)
LAYER = jmoe.Layer(router_weight=ROUTER_WEIGHT, router=CASE.router, experts=CASE.experts)


@pytest.mark.parametrize(
    ("changes", "x", "message"),
    [
        ({}, CASE.x[:, :64], r"got \(6, 64\) and \(6, 200\)"),
        ({}, [[1.0]], "x must be an array"),
        ({"router_weight": ROUTER_WEIGHT.T}, CASE.x, r"router_weight \[E, D\], .* \(200, 6\)"),
        # With as many tokens as experts, this one would be added along the tokens.
        ({"router_bias": np.ones((E, 1), "f4")}, CASE.x, r"router_bias must have shape \(6,\)"),
        ({"shared_gate": ROUTER_WEIGHT[:1]}, CASE.x, "shared_gate came without shared"),
    ],
)
def test_parts_that_do_not_fit_are_named(changes, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dataclasses.replace(LAYER, **changes)(x, mask=np.ones(T, bool))
