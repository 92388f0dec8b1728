"""A call of a whole block: one op where it can be, and else the ops of its parts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge.ops import schemas
from torch_bridge.ops.layer import LayerCall
from torch_bridge.ops.prepare import autocast


class BlockCall(NamedTuple):
    """`routed` has a router's fields but no logits, and `shared` has no routing at all."""

    routed: LayerCall
    router_weight: Tensor
    router_bias: Tensor | None = None
    shared: LayerCall | None = None
    shared_gate: Tensor | None = None

    def run(self) -> Tensor:
        call = self.routed
        extras = call.lora, call.adapter_ids, call.compute
        if call.batch_invariant or any(extra is not None for extra in extras):
            return self._run_in_steps()
        x, values, scales, options = call.prepared()
        own = self.router_weight, *values, self.router_bias, call.selection_bias, call.mask
        shared: tuple[Any, ...] = (None,) * 12
        formats: tuple[Any, ...] = None, None, None, "out_in"
        if self.shared is not None:
            _, values, parts, formats = self.shared.prepared()
            shared = *values, self.shared.bias1, self.shared.bias2, *parts
        tensors = (
            x,
            *own,
            call.expert_map,
            call.bias1,
            call.bias2,
            *scales,
            self.shared_gate,
            *shared,
        )
        wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
        if wanted and call.out is None:
            return self._run_in_steps()
        out = call.result_for(x)
        router = call.score, call.groups, call.top_groups, call.scale, call.top_k, call.renormalize
        schemas.block_out(out, *tensors, *router, *formats[:4], *options[:-2], call.backend)
        return out

    def _run_in_steps(self) -> Tensor:
        call, shared, extra = self.routed, self.shared, None
        x, live = autocast(call.x)[0], None if call.mask is None else call.mask[:, None]
        if live is not None:  # A NaN in a masked token would otherwise reach the router's gradient.
            x = torch.where(live, x, 0)

        def logits(weight: Tensor, bias: Tensor | None = None) -> Tensor:
            return schemas.router_logits(x, weight, bias, call.batch_invariant, call.backend)

        weights, ids = schemas.route(
            *(logits(self.router_weight, self.router_bias), call.selection_bias, call.mask),
            *(call.top_k, call.renormalize, call.score, call.groups, call.top_groups, call.scale),
            call.backend,
        )
        if shared is not None:  # It runs first, because `out` may be x.
            count = len(shared.w2 if isinstance(shared.w2, Tensor) else shared.w2.values)
            every = torch.arange(count, dtype=torch.int32, device=x.device).expand(len(x), count)
            gates = torch.ones_like(every, dtype=torch.float32)
            if self.shared_gate is not None:
                gates = logits(self.shared_gate).sigmoid()
            every = every if live is None else torch.where(live, every, -1)
            extra = shared._replace(x=x, weights=gates, ids=every).run()
        y = call._replace(x=x, weights=weights, ids=ids, **_NO_ROUTER).run()
        if extra is None:
            return y
        return y + extra if call.out is None else y.add_(extra)


_NO_ROUTER = {
    name: LayerCall._field_defaults[name]
    for name in ("selection_bias", "mask", "score", "groups", "top_groups", "scale", "top_k")
}


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _logits_gradients(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, bias), wanted = ctx.saved_tensors, ctx.needs_input_grad
    with torch.autocast(x.device.type, enabled=False):
        d_x = (cotangent @ weight.float()).to(x.dtype) if wanted[0] else None
        d_weight = (cotangent.T @ x.float()).to(weight.dtype) if wanted[1] else None
    return d_x, d_weight, cotangent.sum(0).to(bias.dtype) if wanted[2] else None, None, None


torch.library.register_autograd("jmoe::_router_logits", _logits_gradients, setup_context=_save)
