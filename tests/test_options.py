"""The static options of the public types, in forms that a user may give them."""

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from tests.layers import assert_trained, call, make_case, train

SMALL = {"model": 24, "hidden": 8, "dtype": "float32"}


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
