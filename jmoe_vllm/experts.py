"""jmoe as the experts of vLLM's modular kernel, between its dispatch and its combine."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from jmoe_vllm import activation
from jmoe_vllm.formats import Format
from jmoe_vllm.routing import Routing, live_tokens
from torch_bridge.ops.layer import LayerCall
from torch_bridge.runtime.warmup import start_warmup


class _Experts(FusedMoEExpertsModular):
    """Keeps no tensor between calls: offloading and reloading both swap the layer's parameters."""

    # vLLM asks these only when it chooses a kernel, and `support` has made that choice.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = (
        _supports_activation
    ) = _supports_parallel_config = staticmethod(lambda *_: True)

    def __init__(self, layer: Any, format: Format, quant_config: Any, **batching: int) -> None:
        super().__init__(layer.moe_config, quant_config, **batching)
        self._layer, self._format = layer, format
        self._activation = activation.of(layer.moe_config)

    def _call(self, **fields: Any) -> Tensor:
        """Runs the layer's weights. `fields` are the other fields of a `LayerCall`."""
        layer = self._layer
        w1, w2 = self._format.weights(layer)
        return LayerCall(
            w1=w1,
            w2=w2,
            bias1=getattr(layer, "w13_bias", None),
            bias2=getattr(layer, "w2_bias", None),
            activation=self._activation,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **fields,
        ).run()


class JmoeExperts(LoRAExpertsMixin, _Experts):
    """Takes rows [T, D] with their global expert ids, and sums each row's weighted results."""

    def __init__(self, layer: Any, format: Format, quant_config: Any, dispatcher: Any) -> None:
        super().__init__(layer, format, quant_config)
        config = layer.moe_config
        self._max_rows = config.max_num_tokens * max(dispatcher.num_dispatchers(), config.pcp_size)
        if config.use_deepep_v2_kernels:  # It may send a row for each of a token's choices.
            self._max_rows *= config.experts_per_token
        self._compiled: set[Hashable] = set()
        self._waits: list[Callable[[], None]] = []

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        # A padding row may hold anything. Its ids are -1, so jmoe gives it to no expert.
        return FusedMoEActivationFormat.PaddedStandard

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has multiplied the rows before dispatching them.
            topk_weights = torch.ones_like(topk_weights)
        lora, adapter_ids = self._adapters(len(hidden_states))
        self._run(
            {"expert_map": expert_map, "lora": lora},
            x=hidden_states,
            x_scales=a1q_scale,
            weights=topk_weights,
            ids=topk_ids,
            adapter_ids=adapter_ids,
            out=output,
        )

    def route_and_apply(self, x: Tensor, logits: Tensor, routing: Routing) -> Tensor:
        """Routes in jmoe's kernel, where nothing has to happen between routing and the experts."""
        mask = live_tokens(self._layer.layer_name, x)
        return self._run(routing.options(), x=x, logits=logits, mask=mask)

    def compile_ahead(self, routing: Routing) -> None:
        """Starts to compile what `route_and_apply` will need, while vLLM traces the model."""
        offloaded = self._layer.w13_weight.device.type != torch.device(self.moe_config.device).type
        if not offloaded:
            call = functools.partial(self._call, **routing.options(), **routing.example())
            self._waits.append(start_warmup(call, self._max_rows))

    def _adapters(self, rows: int) -> tuple[Any, Tensor | None]:
        """The factors and each row's slot. vLLM zeroes the factors of a slot that it disables."""
        if (context := self._lora_context) is None:
            return None, None
        ids = context.local_token_lora_mapping
        if ids is None:
            ids = context.punica_wrapper.token_mapping_meta.token_lora_mapping
        stacks = (
            *(context.w13_lora_a_stacked, context.w13_lora_b_stacked),
            *(context.w2_lora_a_stacked, context.w2_lora_b_stacked),
        )
        return tuple(stack[0] if len(stack) == 1 else stack for stack in stacks), ids[:rows]

    def _run(self, options: dict[str, Any], **per_row: Tensor | None) -> Tensor:
        """Makes a call. `per_row` are those of its fields that have an entry for each row.

        The first call, which vLLM makes at start-up to measure memory, compiles every bucket.
        """
        call = functools.partial(self._call, **options, **per_row)
        kinds = tuple((n, t.dtype, t.shape[1:]) for n, t in per_row.items() if t is not None)
        if kinds not in self._compiled:
            self._compile(call)
            self._compiled.add(kinds)
        return call()

    def _compile(self, call: Callable[[], Tensor]) -> None:
        """Waits even for a wrong guess of `compile_ahead`, which could outlast start-up."""
        self._waits.append(start_warmup(call, self._max_rows))
        while self._waits:
            self._waits.pop()()


class JmoeBatchedExperts(_Experts):
    """Takes [E, M, D] with a count of live rows for each expert, as low-latency dispatchers send.

    M is the dispatcher's fixed capacity, so the first call compiles all that is needed.
    """

    def __init__(self, layer: Any, format: Format, quant_config: Any, dispatcher: Any) -> None:
        super().__init__(
            *(layer, format, quant_config),
            max_num_tokens=dispatcher.max_num_tokens_per_rank(),
            num_dispatchers=dispatcher.num_dispatchers(),
        )

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceDelegate:
        return TopKWeightAndReduceDelegate()  # The dispatcher's combine applies the weights.

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self._layer.local_num_experts, M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        counts = expert_tokens_meta.expert_num_tokens[: len(hidden_states)]
        self._call(x=hidden_states, x_scales=a1q_scale, counts=counts, out=output)
