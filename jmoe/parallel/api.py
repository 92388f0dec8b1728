"""`sharded_experts`: check the call, and choose how its tokens travel."""

import dataclasses
import functools
import warnings

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmoe import transforms
from jmoe.arguments import layer_operands
from jmoe.backends import Tactic
from jmoe.checks import check_choice
from jmoe.experts import Experts, has_halves
from jmoe.lora import LoRA
from jmoe.operands import LayerOperands
from jmoe.parallel import shard
from jmoe.parallel.axes import AnyMesh, AxisNames, spec
from jmoe.parallel.layout import Layout
from jmoe.routing import Routing
from jmoe.transforms import empty
from jmoe.transforms.passes import Options

EXCHANGES = ("all_to_all", "all_gather", None)
# Elements of x that a device may gather. An estimate: at 6 bytes each, out and back, NVLink takes
# about as long over them as over starting the two more collectives of an all-to-all.
_MOST_GATHERED = 2**20


def sharded_experts(
    x: Array,
    routing: Routing,
    experts: Experts,
    *,
    mesh: AnyMesh,
    expert_axis: AxisNames = None,
    token_axes: AxisNames = (),
    model_axis: AxisNames = None,
    exchange: str | None = None,
    expert_map: Array | None = None,
    lora: LoRA | None = None,
    adapter_ids: Array | None = None,
    backend: str | None = None,
    tactic: Tactic | None = None,
    batch_invariant: bool = False,
) -> Array:
    """`fused_experts` on a mesh. It takes whole arrays, and drops no token under any routing.

    Args:
        x: The tokens [..., D], in the dtype of any weights that are not quantised.
        routing: Weights and ids, [..., K]. An id that is negative or too large adds nothing.
        experts: All the experts.
        mesh: The devices. Its axes are all automatic or all explicit.
        expert_axis: The mesh axis, or axes, that split the experts and also the tokens.
        token_axes: More mesh axes that split the tokens. The weights are replicated along them.
        model_axis: The mesh axis, or axes, that split each expert's width F.
        exchange: How tokens reach their experts: "all_to_all", or "all_gather" with a
            reduce-scatter back. None takes the second for small batches.
        expert_map: [global E], each id's index in `experts`, or -1 to leave it out.
        lora: Adapters for all the experts.
        adapter_ids: As for `fused_experts`.
        backend: As for `fused_experts`, but not "interpret".
        tactic: As for `fused_experts`, for each device's call.
        batch_invariant: Whether a token's bits must not depend on the rest of the batch.
    """
    operands = layer_operands(x, routing, experts, expert_map, lora, adapter_ids)
    options = Options.capture(backend, tactic, batch_invariant)
    _check_context(options)
    layout = Layout.of(operands, mesh, expert_axis, token_axes, model_axis)
    exchange = _exchange(exchange, layout, x.size, options.batch_invariant)
    if layout.model and has_halves(experts) and options.device.platform != "cpu":
        warnings.warn(
            f'With model_axis, a single w1 with gate="{experts.gate}" moves between devices on '
            "every call. Pass it as a (gate, up) pair, which stays in place.",
            stacklevel=2,
        )
    operands = jax.tree.map(transforms.saturated, operands)
    return _on_mesh(_agreed(options, mesh), layout, exchange, operands)


def _check_context(options: Options) -> None:
    if options.backend == "interpret":
        raise ValueError('backend="interpret" cannot run on a mesh. Use backend="xla".')
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            "sharded_experts takes whole arrays, and was called inside jax.shard_map. Call it "
            "outside, or call fused_experts here with an expert_map."
        )


def _exchange(asked: str | None, layout: Layout, elements: int, batch_invariant: bool) -> str:
    check_choice("exchange", asked, EXCHANGES)
    if batch_invariant and asked == "all_gather":
        raise ValueError(
            'exchange="all_gather" sums in an order that depends on the batch, so it cannot be '
            "batch_invariant. Leave exchange out."
        )
    small = elements // layout.token_shards * layout.expert_devices <= _MOST_GATHERED
    return asked or ("all_gather" if small and not batch_invariant else "all_to_all")


def _agreed(options: Options, mesh: AnyMesh) -> Options:
    """Processes must compile one program, and their own timings would give each other tactics."""
    several = mesh.is_multi_process if isinstance(mesh, Mesh) else jax.process_count() > 1
    if not (several and options.tuning.tuner):
        return options
    warnings.warn(
        "autotune times nothing for a mesh of several processes, which could each find other "
        "tactics. Call jmoe.tune in one, and give its table to use_tactics in all.",
        stacklevel=3,
    )
    return dataclasses.replace(options, tuning=options.tuning.without_tuner())


@functools.partial(jax.jit, static_argnames="exchange")
def _on_mesh(options: Options, layout: Layout, exchange: str, operands: LayerOperands) -> Array:
    if empty.applies(operands):
        return empty.result(operands)
    specs, place = layout.specs(operands), functools.partial(_place, layout.mesh)
    y = jax.shard_map(
        functools.partial(shard.layer, options, layout, exchange),
        mesh=layout.mesh,
        in_specs=(specs,),
        out_specs=spec(*layout.tokens),
    )(jax.tree.map(place, operands, specs))
    return place(y, jax.typeof(operands.x).sharding.spec)


def _place(mesh: AnyMesh, array: Array, wanted: PartitionSpec) -> Array:
    """On automatic axes XLA does this unasked."""
    return jax.reshard(array, NamedSharding(mesh, wanted)) if mesh.explicit_axes else array
