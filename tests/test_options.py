"""The static options of the public types, in forms that a user may give them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from tests import layers
from tests.layers import assert_close, assert_trained, make_case, oracle, train

SMALL = {"model": 24, "hidden": 8, "dtype": "float32"}
call = functools.partial(layers.call, backend="xla")


def test_a_table_tuned_with_numpys_scalars_is_saved_and_serves_pythons(tmp_path):
    def case_of(top_k, flag):
        router = jmoe.Router(top_k, renormalize=flag)
        return make_case(1, router=router, weight_on_input=flag, **SMALL)

    jmoe.tune(call, case_of(np.int64(2), np.True_)).save(tmp_path / "table.json")
    with jmoe.use_tactics(jmoe.Table.load(tmp_path / "table.json")):
        assert [choice.source for choice in jmoe.explain(call, case_of(2, True))] == ["table"]


def test_swiglu_takes_scalar_arrays_and_stays_float32_under_x64():
    activation = jmoe.SwiGLU(np.float64(1.5), jnp.float32(0.5), np.int64(2))
    assert activation == jmoe.SwiGLU(1.5, 0.5, 2.0)
    case = make_case(activation=activation, **SMALL)
    with jax.enable_x64():
        results = train(case, "xla")
    assert_trained(results, case)


class Doubled(jmoe.SwiGLU):
    def __call__(self, gate, up):
        return 2 * super().__call__(gate, up)


def test_a_subclass_of_swiglu_is_not_taken_for_swiglu():
    plain, doubled = (make_case(activation=kind(), **SMALL) for kind in (jmoe.SwiGLU, Doubled))
    assert_close([call(doubled), oracle(doubled)], [2 * oracle(plain)] * 2, 1e-5)
    assert jmoe.explain(call, plain)[0].problem != jmoe.explain(call, doubled)[0].problem
