"""The routing kernel. A warp takes a token, and lane l holds experts l, l + 32, ..."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe import scores
from jmoe.operands import RouteOperands, SharedChoices
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import WARP, WARPS, Ref
from jmoe.pallas.simt.launch import Target, block_index, launch
from jmoe.pallas.simt.warp import divide, live_count, warp_and_lane, warp_sum
from jmoe.routing import Router, Routing

# This key ranks below -inf. It marks padding, and entries that are already taken.
_ABSENT = jnp.iinfo(jnp.int32).min
_NO_INDEX = jnp.iinfo(jnp.int32).max

Spread = list[Array]  # A row across a warp: entry i is `spread[i // 32]` in lane i % 32.


def route(operands: RouteOperands, target: Target) -> Routing:
    def body(inputs: RouteOperands, outputs: Routing, _: object) -> None:
        intrinsics.follow_previous_kernel()
        route_tokens(inputs, outputs, block_index() * WARPS)

    blocks = pl.cdiv(len(operands.logits), WARPS)
    return launch(
        body, operands, routing_type(operands), name="route", target=target, blocks=blocks
    )


def routing_type(operands: RouteOperands) -> Routing:
    shape = len(operands.logits), operands.choices
    return Routing._make(jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.float32, jnp.int32))


def route_tokens(
    inputs: RouteOperands, outputs: Routing, first: Array, ids_smem: Ref | None = None
) -> None:
    """Routes the four tokens from `first`. `ids_smem` gets a copy of the ids."""
    token, top_k = TokenLogits(inputs, first), inputs.choices
    ids, find_weights = choices_of(token, inputs.shared)
    weights, ids = find_weights(), [jnp.where(token.routed, id_, -1) for id_ in ids]
    for rank, weight, id_ in zip(spread_indices(top_k), weights, ids, strict=True):
        results = (outputs.weights, weight), (outputs.ids, id_)
        for ref, value in results if ids_smem is None else (*results, (ids_smem, id_)):
            intrinsics.store(ref, token.index, rank, value=value, where=token.live & (rank < top_k))


def choices_of(
    token: "TokenLogits", shared: SharedChoices | None
) -> tuple[Spread, Callable[[], Spread]]:
    """The ids of all the token's choices, and a function that gives their weights.

    With `shared` ones, the choices must fit one warp.
    """
    ids = _best_experts(token)
    if shared is None:
        return ids, lambda: token.scaled_weights(ids)
    number = warp_and_lane()[1] - token.router.top_k

    def weights() -> Spread:
        where = token.routed & (number >= 0) & (number < shared.count)
        logit = intrinsics.load(
            shared.logits, token.index, divide(number, shared.slices)[0], where=where
        )
        gate = jnp.where(where, shared.scale * scores.score("sigmoid", logit), 0)
        return [jnp.where(number < 0, token.scaled_weights(ids)[0], gate)]

    return [jnp.where(number < 0, ids[0], token.count + number)], weights


def _best_experts(token: "TokenLogits") -> Spread:
    """The ids of the token's top-k experts, which are in range even if it is not routed."""
    router, candidates = token.router, zip(token.experts, _keys(token), strict=True)
    keys = [jnp.where(token.holds(expert), key, _ABSENT) for expert, key in candidates]
    if router.groups > router.top_groups:
        keys = _keep_best_groups(keys, router, token.count)
    return _take_best(keys, router.top_k)[0]


def spread_indices(count: int) -> Spread:
    """The index of each entry that this lane holds, in a spread of `count` entries."""
    _, lane = warp_and_lane()
    return [lane + first for first in range(0, count, WARP)]


class TokenLogits:
    """The logits of this warp's token. Warp w takes token `first + w`."""

    def __init__(self, inputs: RouteOperands, first: Array) -> None:
        self.logits_gmem, self.router = inputs.logits, inputs.router
        tokens, self.count = inputs.logits.shape
        self.index = first + warp_and_lane()[0]
        self.live = self.routed = self.index < live_count(inputs.live_tokens, tokens)
        if inputs.mask is not None:
            self.routed = intrinsics.load(inputs.mask, self.index, where=self.live) != 0
        self.experts = spread_indices(self.count)
        self.logits = self._at(self.experts, [self.holds(e) for e in self.experts])

    @functools.cached_property
    def _softmax(self) -> "_Softmax":
        return _Softmax(self.logits)

    def holds(self, expert: Array) -> Array:
        return expert < self.count

    def score(self, logit: Array) -> Array:
        kind = self.router.score
        return self._softmax(logit) if kind == "softmax" else scores.score(kind, logit)

    def chosen(self, ids: Spread) -> Spread:
        """The logits at `ids`, and -inf in the lanes past top-k."""
        top_k = self.router.top_k
        return self._at(ids, [rank < top_k for rank in spread_indices(top_k)])

    def weights(self, ids: Spread) -> Spread:
        """The routing weights of `ids`, before the router's `scale` is applied."""
        if not self.router.renormalize:
            return [self.score(logit) for logit in self.chosen(ids)]
        logs = [scores.log_score(self.router.score, logit) for logit in self.chosen(ids)]
        return [*map(_Softmax(logs), logs)]

    def scaled_weights(self, ids: Spread) -> Spread:
        """The final routing weights of `ids`, which are zero if the token is not routed."""
        weights = [jnp.where(self.routed, self.router.scale * w, 0) for w in self.weights(ids)]
        if self.router.finite_weights:
            return [jnp.where(jnp.abs(w) < jnp.inf, w, 0) for w in weights]
        return weights

    def _at(self, experts: Spread, wanted: Spread) -> Spread:
        logits = [
            intrinsics.load(self.logits_gmem, self.index, expert, where=self.routed & where)
            for expert, where in zip(experts, wanted, strict=True)
        ]
        return [jnp.where(w, logit, -jnp.inf) for w, logit in zip(wanted, logits, strict=True)]


class _Softmax:
    """The softmax over `logits`, as a function of any one of them."""

    def __init__(self, logits: Spread) -> None:
        self.peak = _from_key(_best([*map(_to_key, logits)]))
        self.total = warp_sum([jnp.exp(logit - self.peak) for logit in logits])

    def __call__(self, logit: Array) -> Array:
        return jnp.exp(logit - self.peak) / self.total


def _keys(token: TokenLogits) -> Spread:
    """The integer keys by which the experts are ranked."""
    bias_gmem = token.router.selection_bias
    if bias_gmem is None:
        # Every score grows with the logit, so the logits are ranked. Unlike scores, they neither
        # saturate nor underflow.
        return [*map(_to_key, token.logits)]
    biases = [intrinsics.load(bias_gmem, e, where=token.holds(e)) for e in token.experts]
    return [_to_key(token.score(x) + b) for x, b in zip(token.logits, biases, strict=True)]


def _to_key(value: Array) -> Array:
    """An int32 that sorts as the float does, for integer warp reductions. NaN ranks as -inf."""
    value = jnp.where(value > -jnp.inf, jnp.where(value == 0, 0.0, value), -jnp.inf)
    return _flip_negative(lax.bitcast_convert_type(value, jnp.int32))


def _from_key(key: Array) -> Array:
    return lax.bitcast_convert_type(_flip_negative(key), jnp.float32)


def _flip_negative(bits: Array) -> Array:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _best(keys: Sequence[Array]) -> Array:
    return intrinsics.warp_reduce("max", functools.reduce(jnp.maximum, keys))


def _pop_best(keys: Spread) -> tuple[Array, Array, Spread]:
    """The greatest key, the lowest index that holds it, and the keys without that one."""
    best, indices = _best(keys), spread_indices(WARP * len(keys))
    holders = [jnp.where(key == best, i, _NO_INDEX) for key, i in zip(keys, indices, strict=True)]
    index = intrinsics.warp_reduce("min", functools.reduce(jnp.minimum, holders))
    return best, index, _put(keys, index, _ABSENT)


def _put(row: Spread, index: Array, value: Array | int) -> Spread:
    indices = spread_indices(WARP * len(row))
    return [jnp.where(i == index, value, old) for old, i in zip(row, indices, strict=True)]


def _filled(count: int, value: int) -> Spread:
    return [intrinsics.per_thread(jnp.int32(value))] * pl.cdiv(count, WARP)


def _take_best(keys: Spread, count: int) -> tuple[Spread, Spread]:
    """The indices of the `count` greatest keys, best first, and the keys that are left."""

    def take(rank: Array, state: tuple[Spread, Spread]) -> tuple[Spread, Spread]:
        taken, keys = state
        _, index, keys = _pop_best(keys)
        return _put(taken, rank, index), keys

    return lax.fori_loop(0, count, take, (_filled(count, 0), keys))


def _keep_best_groups(keys: Spread, router: Router, experts: int) -> Spread:
    """The keys, with every expert outside the router's `top_groups` best groups made absent."""
    size = experts // router.groups
    groups = [divide(expert, size)[0] for expert in spread_indices(experts)]

    def rank_group(group: Array, ranks: Spread) -> Spread:
        members = [jnp.where(g == group, key, _ABSENT) for g, key in zip(groups, keys, strict=True)]
        if router.selection_bias is None or size == 1:
            return _put(ranks, group, _best(members))
        best, _, others = _pop_best(members)
        return _put(ranks, group, _to_key(_from_key(best) + _from_key(_best(others))))

    ranks = lax.fori_loop(0, router.groups, rank_group, _filled(router.groups, _ABSENT))
    _, left = _take_best(ranks, router.top_groups)

    def was_taken(group: Array) -> Array:
        hits = [
            (group >> 5 == i) & (intrinsics.shuffle(rank, group) == _ABSENT)
            for i, rank in enumerate(left)
        ]
        return functools.reduce(jnp.logical_or, hits)

    return [jnp.where(was_taken(g), key, _ABSENT) for g, key in zip(groups, keys, strict=True)]
