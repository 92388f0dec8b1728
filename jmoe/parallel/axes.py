"""Names of mesh axes, and which of them split an array."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

AnyMesh = Mesh | AbstractMesh
AxisNames = str | Sequence[str] | None  # As a user gives them.
Axes = tuple[str, ...]
Split = tuple[Axes, ...]  # The mesh axes that split each axis of an array, outermost first.


def checked_axes(
    mesh: Any, expert_axis: AxisNames, token_axes: AxisNames, model_axis: AxisNames
) -> tuple[Axes, ...]:
    """Each role's axes, without those of size 1."""
    if not isinstance(mesh, AnyMesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}. Use jax.make_mesh."
        )
    if mesh.auto_axes and mesh.explicit_axes:
        # Resharding along the explicit axes would make XLA gather along the automatic ones.
        raise ValueError(
            f"The mesh axes {mesh.auto_axes} are automatic while {mesh.explicit_axes} are "
            "explicit. Give all axes one type."
        )
    expert, token, model = groups = [_names(n) for n in (expert_axis, token_axes, model_axis)]
    for name, axes in zip(("expert_axis", "token_axes", "model_axis"), groups, strict=True):
        if any(axis not in mesh.axis_names or axes.count(axis) > 1 for axis in axes):
            raise ValueError(
                f"{name} must name distinct axes of the mesh {mesh.axis_names}, got {axes}."
            )
    if shared := [axis for axis in model if axis in expert + token]:
        raise ValueError(
            f"model_axis must differ from expert_axis and token_axes, but {shared} is in both."
        )
    return tuple(tuple(axis for axis in axes if mesh.shape[axis] > 1) for axes in groups)


def devices_along(mesh: AnyMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def spec(*split: Axes) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in split))


def split_by(given: PartitionSpec, ndim: int) -> Split:
    return tuple(map(_names, [*given, *[None] * ndim][:ndim]))


def stored_split(array: Array) -> Split:
    """How `array` is split, as far as that shows: under `jit`, automatic axes do not."""
    concrete = isinstance(array, Array) and not isinstance(array, jax.core.Tracer)
    sharding = array.sharding if concrete else jax.typeof(array).sharding
    if not isinstance(sharding, NamedSharding):
        return ((),) * array.ndim
    return tuple(
        tuple(axis for axis in axes if sharding.mesh.shape[axis] > 1)
        for axes in split_by(sharding.spec, array.ndim)
    )


def _names(names: Any) -> Axes:
    if names is None:
        return ()
    return tuple(names) if isinstance(names, tuple | list) else (names,)
