"""What replaces the kernel-specific half of one of vLLM's quantisation methods."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

from jmoe_vllm.experts import JmoeBatchedExperts, JmoeExperts
from jmoe_vllm.formats import Format
from jmoe_vllm.routing import Routing, can_route, dispatches


class JmoeMethod(FusedMoEMethodBase):
    """Mixed in before vLLM's class, which goes on creating and loading the parameters."""

    moe_kernel: Any
    format: Format
    may_route: bool  # It is false if vLLM has to return each token's experts to the client.
    routing: Routing | None = None  # It is set after loading, if jmoe's kernel is to route.
    skip_forward_padding = has_unpadded_output = False

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        # The base class pads for the dispatcher. vLLM's subclasses would pad for their kernels.
        model, width = FusedMoEMethodBase.maybe_roundup_sizes(self, *args, **kwargs)
        return model, self.format.padded(width)

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        config = self.moe
        if (
            config.hidden_dim != config.hidden_dim_unpadded
            or config.intermediate_size_per_partition
            != config.intermediate_size_per_partition_unpadded
        ):
            # Loading leaves the padding as it is. vLLM clears it again before each reload.
            for parameter in layer.parameters(recurse=False):
                if parameter.ndim == 3:
                    parameter.data.zero_()

    def process_weights_after_loading(self, layer: Any) -> None:
        """Runs after the first load and after each reload."""
        self.format.convert(layer)
        if type(self).__name__ == "AutoGPTQMoEMethod":  # It creates biases for every checkpoint.
            for name in {"w13_bias", "w2_bias"} - layer._loaded_expert_biases:
                layer.register_parameter(name, None)
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = self._make_kernel(layer)
            if self.format.prepared:
                layer.register_state_dict_post_hook(_mark_as_prepared)

    def get_fused_moe_quant_config(self, layer: Any) -> FusedMoEQuantConfig:
        """Tells vLLM only how tokens are to travel, as the experts read the scales off the layer.

        Tokens for block fp8 cross between GPUs in fp8, which halves the traffic. All others stay
        in 16 bits, because jmoe rounds them itself and adapters need them unrounded.
        """
        if self.format.has_blocks and dispatches(self.moe) and not self.moe.is_lora_enabled:
            return FusedMoEQuantConfig.make(
                torch.float8_e4m3fn, block_shape=[self.format.group] * 2
            )
        return FusedMoEQuantConfig.make()

    def _make_kernel(self, layer: Any) -> FusedMoEKernel:
        dispatcher = maybe_make_prepare_finalize(
            self.moe,
            self.moe_quant_config,
            layer._expert_routing_tables(),
            allow_new_interface=True,
        )
        experts = JmoeBatchedExperts if dispatcher.activation_format.is_batched else JmoeExperts
        return FusedMoEKernel(
            dispatcher, experts(layer, self.format, self.moe_quant_config, dispatcher)
        )

    def take_routing(self, runner: Any) -> None:
        """Takes over from the runner's router, if jmoe's kernel can make the same choices."""
        if self.may_route and can_route(runner):
            self.routing = Routing(runner)
            self.moe_kernel.fused_experts.compile_ahead(self.routing)

    @property
    def is_monolithic(self) -> bool:
        """vLLM's word for experts that take the router's logits."""
        return self.routing is not None

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        return self.moe_kernel.fused_experts.route_and_apply(x, router_logits, self.routing)

    def apply(self, layer: Any, x: Tensor, **routed: Any) -> Tensor:
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **routed,
        )


def _mark_as_prepared(layer: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """A saved state would be reordered a second time when loaded. This key makes that load fail."""
    state[f"{prefix}reordered_by_jmoe_and_not_loadable"] = torch.ones(1)


def take_over(method: Any, format: Format) -> JmoeMethod:
    """Turns a method of vLLM's, which has yet to create its parameters, into a `JmoeMethod`."""
    method.__class__ = _mixed(method.__class__)
    method.format = format
    method.may_route = not get_current_vllm_config().aux_output_config.enable_return_routed_experts
    method.supports_pre_processed_weights = False  # Those are in another kernel's layout.
    if format.has_blocks:
        # Where a rank's width cuts a block, vLLM would load smaller blocks. Deal out whole ones.
        config = method.moe
        method.weight_scale_refine, method.moe_block_shape = None, [format.group] * 2
        cut = config.intermediate_size_per_partition % format.group != 0
        config.tp_shard_with_padding = cut and config.tp_size > 1
    return method


@functools.cache
def _mixed(stock: type) -> type:
    # vLLM's weight loaders tell formats apart by the name of the method's class.
    return type(stock.__name__, (JmoeMethod, stock), {})
