"""SonicMoE, which tunes its own GEMMs, here over five of QuACK's tile shapes."""

import random
from functools import partial

import torch
import triton.testing
from quack import gemm_interface
from sonicmoe import moe_TC_softmax_topk_layer
from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel
from torch import Tensor

from bench.models import Model
from bench.sides import Layer
from bench.workloads import Case

# tile_m, tile_n, pingpong, cluster_m
TILES = {
    (128, 256, False, 2),
    (128, 256, False, 1),
    (128, 192, True, 2),
    (128, 128, True, 1),
    (256, 128, False, 1),
}
GEMMS = ("gemm_tuned", "gemm_gated_tuned", "gemm_dgated_tuned")


def restart_tuning() -> None:
    """Forget earlier winners, which were timed while other processes shared the card."""
    for name in GEMMS:
        tuner = getattr(gemm_interface, name)
        tuner.configs = [
            candidate
            for candidate in tuner.configs
            if (c := candidate.kwargs["config"]).device_capacity == 9
            and not c.swap_ab
            and (c.tile_m, c.tile_n, c.pingpong, c.cluster_m) in TILES
        ]
        # The cells' processes share QuACK's disk cache of kernels. In different orders they
        # divide the compiling between them, and need no further processes of QuACK's own.
        random.SystemRandom().shuffle(tuner.configs)
        tuner._precompile = lambda *args, **kwargs: None
        tuner.cache_results = False
        tuner.cache.clear()
    token_gather_sum_kernel.do_bench = partial(triton.testing.do_bench, warmup=2, rep=15)
    token_gather_sum_kernel.cache.clear()


def layer(model: Model, case: Case) -> Tensor:
    out, _, _ = moe_TC_softmax_topk_layer(
        x=case.x,
        router_w=case.router,
        w1=case.w1.permute(1, 2, 0),
        b1=None,
        w2=case.w2.permute(1, 2, 0),
        b2=None,
        K=model.top_k,
        stream_id=torch.cuda.current_stream().cuda_stream,
        is_inference_mode_enabled=not case.x.requires_grad,
        concat_layout=True,
    )
    return out


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    restart_tuning()
    return {"tuned": partial(layer, model)}
