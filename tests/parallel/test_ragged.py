"""The GPUs' exchange. CPUs lack `ragged_all_to_all`, so it is written out from its docstring."""

import functools

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies
from hypothesis.extra.numpy import arrays
from jax import lax
from jax.sharding import PartitionSpec as P

from jmoe.parallel import all_to_all, api
from jmoe.transforms.sharding import vary_like
from tests.layers import assert_trained
from tests.parallel.meshes import compiled, mesh_of, routed_case, routings, stored, training_on
from tests.quantized import with_adapters

DEVICES, TOKENS, TOP_K = 4, 5, 3


def on_the_host(operands, input_offsets, send_sizes, output_offsets, recv_sizes, capacity):
    """Each argument has a leading axis of devices. Unwritten rows hold NaN, or a valid id."""
    np.testing.assert_array_equal(send_sizes, recv_sizes.T)
    stale = 1 if operands.dtype.kind in "iu" else np.nan
    results = np.full((len(operands), capacity, operands.shape[2]), stale, operands.dtype)
    writes = np.zeros(results.shape[:2], int)
    for (sender, receiver), size in np.ndenumerate(send_sizes):
        source = input_offsets[sender, receiver] + np.arange(size)
        target = output_offsets[sender, receiver] + np.arange(size)
        assert (source >= 0).all() and (target >= 0).all()
        results[receiver, target] = operands[sender, source]
        writes[receiver, target] += 1
    assert writes.max() <= 1
    return results


@pytest.fixture(scope="module")
def emulated():
    """Makes CPUs take the ragged path, and lists the calls that were traced."""
    calls = []

    def ragged(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, axis_name):
        calls.append(output.shape)
        arguments = operand, input_offsets, send_sizes, output_offsets, recv_sizes
        results = jax.pure_callback(
            lambda *everyone: on_the_host(*map(np.asarray, everyone), len(output)),
            jax.ShapeDtypeStruct((len(send_sizes), *output.shape), output.dtype),
            *lax.all_gather(arguments, axis_name),
        )
        return vary_like(output, results[lax.axis_index(axis_name)])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax, "ragged_all_to_all", ragged)
        patch.setattr(all_to_all, "_padded", lambda a, n, _, *r: all_to_all._ragged(a, n, *r))
        api._on_mesh.clear_cache()
        yield calls
    api._on_mesh.clear_cache()


def test_the_emulation_gives_the_docstrings_example():
    operands = np.float32([[1, 2, 2], [3, 4, 0]])[..., None]
    tables = np.int32([[[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]])
    results = np.nan_to_num(on_the_host(operands, *tables, capacity=4))
    assert results[..., 0].tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


@functools.cache
def round_trip():
    def on_one_device(owners, tokens):
        exchange = all_to_all.AllToAll.plan(("expert",), owners)
        received = exchange.spread(tokens)
        back = exchange.sum_back(received * 10 ** lax.axis_index("expert"))
        return received, exchange.received(), back

    split = P("expert")
    mesh = mesh_of(expert=DEVICES)
    return jax.jit(jax.shard_map(on_one_device, mesh=mesh, in_specs=split, out_specs=split))


@hypothesis.given(
    arrays(np.int32, (DEVICES * TOKENS, TOP_K), elements=strategies.integers(0, DEVICES))
)
@hypothesis.example(np.resize(np.int32([1, 2, 3]), (DEVICES * TOKENS, TOP_K)))  # Full buffers.
def test_a_token_reaches_each_of_its_devices_once(emulated, owners):
    tokens = np.arange(1, len(owners) + 1, dtype=np.float32)
    received, live, back = jax.device_get(round_trip()(owners, tokens[:, None]))
    goes = np.stack([(owners == device).any(axis=1) for device in range(DEVICES)])
    for rows, count, chosen in zip(received.reshape(DEVICES, -1), live, goes, strict=True):
        assert rows[:count].tolist() == tokens[chosen].tolist()
        assert np.isnan(rows[count:]).all()
    assert back[:, 0].tolist() == (tokens * (10 ** np.arange(DEVICES) @ goes)).tolist()


@pytest.mark.slow
def test_training_on_three_axes_with_adapters_reads_no_row_that_was_not_received(emulated):
    mesh, case = mesh_of(data=2, expert=2, model=2), routed_case(biases=True, gate="last")
    case = with_adapters(case, np.arange(24, dtype=np.int8) % 5 - 1, shared=["a1"])
    emulated.clear()
    step = compiled(training_on(mesh, exchange="all_to_all"), stored(case, mesh))
    assert emulated
    for routed in routings(case):
        assert_trained(step(stored(routed, mesh)), routed)
