"""A call on sharded operands is split by token or refused. Only a `Block` is ever gathered.

Left alone, XLA would all-gather a kernel's operands and do all the work on every device. JAX has
three kinds of mesh axis. A manual one (`shard_map`) has split the call already. An explicit one
shows in an array's type. An automatic one is known only once XLA has propagated the shardings.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jmoe.operands import RouteOperands
from jmoe.transforms.nesting import on_shards
from jmoe.transforms.trees import (
    BLOCK,
    PER_TOKEN,
    SAVED,
    AnyOperands,
    map_named,
    named_leaves,
    token_rank,
)

_REMEDY = (
    "jmoe splits a call by token only, and gathers nothing unasked. Replicate the array first, "
    "call inside jax.shard_map, or for experts that are split call sharded_experts."
)


def check_concrete(operands: AnyOperands) -> None:
    """Refuses at once what `deferred` could refuse only while compiling."""
    if any(map(_is_split, jax.tree.leaves(operands))):
        rank = token_rank(operands)
        for name, leaf in named_leaves(operands):
            if _is_split(leaf):
                _check_split(name, leaf.shape, leaf.sharding, rank)


def known(function: Callable, operands: AnyOperands) -> Any:
    """`function(operands)`, on each token shard that the operands' types show."""

    def on_shard(shard: AnyOperands) -> Any:
        # Casting here, outside the `custom_vjp`, is what sums a replicated weight's gradient.
        return function(vary_like(shard, shard))

    mesh, context = explicit_mesh(operands), jax.sharding.get_abstract_mesh()
    if mesh is None and isinstance(operands, RouteOperands) and _beside_manual(context):
        return _split_freely(on_shard, operands, context)
    if mesh is None:
        return on_shard(operands)
    tokens = _token_spec(jax.tree.map(jax.typeof, operands), token_rank(operands))
    specs = _by_token(operands, tokens)
    operands = jax.tree.map(
        lambda a, spec: jax.reshard(a, NamedSharding(mesh, spec)), operands, specs
    )
    # Naming no axes takes them all, except for one that an enclosing `vmap` maps over.
    axes = mesh.explicit_axes if mesh.auto_axes else ()
    return on_shards(on_shard, operands, mesh, (specs, tokens), axes)


def explicit_mesh(arrays: Any) -> AbstractMesh | None:
    """The mesh with explicit axes that the context or the arrays' types name, if there is one."""
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    return next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes), None)


def vary_like(source: Any, tree: Any) -> Any:
    """Marks all of `tree` as varying over each manual axis that any of `source` varies over."""
    axes = frozenset().union(*map(_varying, jax.tree.leaves(source)))
    missing = jax.tree.map(lambda leaf: axes - _varying(leaf), tree)
    return jax.tree.map(
        lambda a, new: lax.pcast(a, tuple(sorted(new)), to="varying") if new else a, tree, missing
    )


def deferred(whole: Callable, shard: Callable, inputs: dict[str, Any]) -> dict[str, Any]:
    """`whole(**inputs)` on one device, and on several `shard(**inputs)` for each token shard.

    Both return a dictionary. Of a shard's results, those that are not per token are summed.
    """
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        if open_axes := _beside_manual(context):
            raise ValueError(
                f"The mesh axes {open_axes} are automatic while others are manual or explicit, so "
                "XLA could shard the operands unseen. Give all axes one type, or name those that "
                "split the tokens in the token_axes of sharded_experts."
            )
        return whole(**inputs)
    rank = token_rank(inputs["operands"])

    def partition(mesh: Any, inputs: tuple[dict[str, Any]], results: dict[str, Any]) -> tuple:
        operands = inputs[0]["operands"]
        if mesh.empty:
            mesh, operands = _with_named_shardings(operands, context)
        tokens = _token_spec(operands, rank)
        axes = tuple(jax.tree.leaves(tuple(tokens)))

        def place(name: str, array: Any) -> NamedSharding:
            if name == SAVED:
                return array.sharding
            return NamedSharding(mesh, tokens if name in PER_TOKEN else PartitionSpec())

        def run(inputs: dict[str, Any]) -> dict[str, Any]:
            summed = map_named(
                lambda name, a: a if name in PER_TOKEN else lax.psum(a, axes), shard(**inputs)
            )
            # No shard reads these, so XLA removes them.
            unused = {key: jax.tree.map(_zero_shard, results[key]) for key in {SAVED} & {*results}}
            return summed | unused

        return mesh, run, map_named(place, results), map_named(place, inputs)

    call = custom_partitioning(lambda inputs: whole(**inputs))
    rule = _rule(inputs, jax.eval_shape(whole, **inputs), rank)
    call.def_partition(partition, sharding_rule=rule)
    return call(inputs)


def _beside_manual(context: AbstractMesh) -> list[str]:
    """The automatic axes of a `shard_map` over other axes, where `deferred` cannot work."""
    return [axis for axis in context.auto_axes if context.manual_axes and context.shape[axis] > 1]


def _split_freely(function: Callable, operands: RouteOperands, mesh: AbstractMesh) -> Any:
    """Routes with each automatic axis on the first token axis that it divides.

    Routing has no weights to gather, and XLA at worst deals out the logits anew.
    """
    left = list(operands.logits.shape[:-1])
    split: list[tuple[str, ...]] = [()] * len(left)
    for axis in mesh.auto_axes:
        place = next((i for i, size in enumerate(left) if size % mesh.shape[axis] == 0), None)
        if place is not None:
            left[place] //= mesh.shape[axis]
            split[place] += (axis,)
    tokens = PartitionSpec(*(axes or None for axes in split))
    return on_shards(function, operands, mesh, (_by_token(operands, tokens), tokens))


def _by_token(operands: AnyOperands, tokens: PartitionSpec) -> Any:
    return map_named(lambda name, _: tokens if name in PER_TOKEN else PartitionSpec(), operands)


def _with_named_shardings(arrays: Any, context: AbstractMesh) -> tuple[Mesh, Any]:
    """Where no argument of the `jit` names a mesh, XLA says only which device holds which slice."""
    first = jax.tree.leaves(arrays)[0]
    devices = list(first.sharding.devices_indices_map(first.shape))
    sizes = dict(context.shape) or {"devices": len(devices)}
    mesh = Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes))
    # The devices one step from the first, whose slices show what each mesh axis splits.
    neighbours = {
        name: mesh.devices.take([1], i, mode="clip").flat[0] for i, name in enumerate(sizes)
    }

    def named(array: Any) -> jax.ShapeDtypeStruct:
        slices = array.sharding.devices_indices_map(array.shape)
        spec = []
        for axis in range(array.ndim):
            starts = {name: slices[device][axis].start for name, device in neighbours.items()}
            splitting = [name for name in starts if starts[name]]
            spec.append(tuple(sorted(splitting, key=lambda name: -starts[name])) or None)
        return array.update(sharding=NamedSharding(mesh, PartitionSpec(*spec)))

    return mesh, jax.tree.map(named, arrays)


def _rule(inputs: Any, results: Any, rank: int) -> SdyShardingRule:
    """Tells XLA that the token axes correspond, and that no others do."""
    fresh = (f"other{i}" for i in itertools.count())

    def mapping(name: str, array: Any) -> ArrayMapping:
        shared = rank if name in PER_TOKEN else 0
        return ArrayMapping(
            *(f"token{i}" if i < shared else next(fresh) for i in range(array.ndim))
        )

    operand_mappings, result_mappings = (
        tuple(itertools.starmap(mapping, named_leaves(tree))) for tree in (inputs, results)
    )
    return SdyShardingRule(operand_mappings, result_mappings)


def _token_spec(operands: Any, rank: int) -> PartitionSpec:
    """How the first sharded operand splits the tokens. Raises if one is split any other way."""
    specs = []
    for name, array in named_leaves(operands):
        _check_split(name, array.shape, array.sharding, rank)
        if name in PER_TOKEN:
            specs.append(tuple(array.sharding.spec)[:rank])
    return PartitionSpec(*next((spec for spec in specs if any(spec)), ()))


def _check_split(name: str, shape: tuple[int, ...], sharding: Any, rank: int) -> None:
    for axis, entry in enumerate(() if name == BLOCK else sharding.spec):
        shards = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(entry))
        if shards > 1 and (name not in PER_TOKEN or axis >= rank):
            raise ValueError(
                f"{name} is sharded along its axis {axis} ({sharding.spec}). {_REMEDY}"
            )
        if shape[axis] % shards:
            # XLA would pad the last shard, and the padding would reach the weights' gradients.
            raise ValueError(
                f"{name} has {shape[axis]} tokens along axis {axis}, which {shards} devices cannot "
                f"share evenly. Pad them and pass a mask. {_REMEDY}"
            )


def _is_split(leaf: Any) -> bool:
    concrete = isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer)
    return concrete and isinstance(leaf.sharding, NamedSharding) and not leaf.is_fully_replicated


def _varying(array: Array) -> frozenset:
    return jax.typeof(array).manual_axis_type.varying


def _zero_shard(array: Any) -> Array:
    return jnp.zeros(array.sharding.shard_shape(array.shape), array.dtype)
