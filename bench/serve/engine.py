"""One vLLM engine. Each lives in a process of its own, which calls these functions in turn."""

import collections
import contextlib
import gc
import json
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from bench.serve.models import deepen, randomise

PROMPT_TOKENS, DECODE_STEPS, SETTLING_STEPS = 128, 24, 5
PREFILL_TOKENS = 1024
MAX_SEQUENCES, MAX_BATCH_TOKENS = 128, 8192

_llm: Any = None


class Case(NamedTuple):
    phase: str  # "decode" or "prefill"
    sequences: int

    def __str__(self) -> str:
        length = f" x {PREFILL_TOKENS}" if self.phase == "prefill" else ""
        return f"{self.phase} {self.sequences}{length}"


def prepare(environment: dict[str, str], log: Path) -> None:
    """Imports vLLM, with its output going to `log`."""
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    from vllm import ModelRegistry
    from vllm.model_executor.models import gpt_oss, qwen3_moe

    # vLLM inspects a model that it knows only by name in a subprocess, which imports it all again.
    for model in qwen3_moe.Qwen3MoeForCausalLM, gpt_oss.GptOssForCausalLM:
        ModelRegistry.register_model(model.__name__, model)


def start(
    folder: Path, config: dict[str, Any], repeats: int, options: dict[str, Any]
) -> dict[str, Any]:
    """Starts the engine, and says which kernel it took and how long that lasted."""
    from vllm import LLM
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            randomise(model)
            deepen(model, repeats)

    global _llm
    (folder / "config.json").write_text(json.dumps(config))
    per_token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    defaults = {
        "load_format": "random",
        "skip_tokenizer_init": True,
        "dtype": "bfloat16",
        "max_model_len": 2 * PREFILL_TOKENS,
        "max_num_seqs": MAX_SEQUENCES,
        "max_num_batched_tokens": MAX_BATCH_TOKENS,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": per_token * MAX_SEQUENCES * 2 * PROMPT_TOKENS,
        "gpu_memory_utilization": 0.05,  # With the cache's size given, vLLM only checks for this.
    }
    with _plugin_clock() as spent:
        began = time.perf_counter()
        _llm = LLM(str(folder), **defaults | options)
        seconds = time.perf_counter() - began
    gc.freeze()  # As `vllm serve` does. A full collection would stall a step for a second.
    [kernel] = _llm.apply_model(_kernel_name)
    return {"kernel": kernel, "start_s": seconds, "plugin_s": sum(spent)}


@contextlib.contextmanager
def _plugin_clock() -> Iterator[list[float]]:
    """Collects the seconds that the plug-in spends on importing JAX and on compiling."""
    spent: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent.append(time.perf_counter() - began)

        return call

    with contextlib.ExitStack() as stack:
        if os.environ["JMOE_VLLM"] == "1":
            from jmoe_vllm import experts, support

            for owner, name in (
                (support, "check_layer"),
                (experts.JmoeExperts, "compile_ahead"),
                (experts.JmoeExperts, "_compile"),
            ):
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def _kernel_name(model: Any) -> str:
    method = model.model.layers[0].mlp.experts.routed_experts.quant_method
    return type(method.moe_kernel.fused_experts).__name__


def outputs() -> dict[str, Any]:
    """What the first MoE block makes of fixed tokens, and the tokens of a short generation."""
    from vllm import SamplingParams
    from vllm.forward_context import set_forward_context

    config = _llm.llm_engine.vllm_config

    @torch.inference_mode()
    def block(model: Any, tokens: int) -> Any:
        generator = torch.Generator().manual_seed(tokens)
        x = torch.randn(tokens, config.model_config.get_hidden_size(), generator=generator)
        with set_forward_context(None, config, num_tokens=tokens):
            y = model.model.layers[0].mlp(x.to(config.device_config.device, torch.bfloat16))
        return y.float().cpu().numpy()

    with _float_scales():
        [blocks] = _llm.apply_model(lambda model: [block(model, n) for n in (1, 32, 1024)])
    # The second token comes from a CUDA graph, in a batch that vLLM has to pad.
    greedy = SamplingParams(temperature=0, max_tokens=2, detokenize=False)
    results = _llm.generate(_prompts(MAX_SEQUENCES - 7, 16), greedy, use_tqdm=False)
    return {"blocks": blocks, "tokens": [list(result.outputs[0].token_ids) for result in results]}


@contextlib.contextmanager
def _float_scales() -> Iterator[None]:
    """Has stock round activations to fp8 as jmoe does, so that their outputs can be compared.

    Wherever DeepGEMM is installed, vLLM makes their scales powers of two. Two layers that are both
    right then differ by 6.4%, since each rounds to other values.
    """
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    try:
        with mock.patch("vllm.envs.VLLM_USE_DEEP_GEMM_E8M0", False):
            is_deep_gemm_e8m0_used.cache_clear()
            yield
    finally:
        is_deep_gemm_e8m0_used.cache_clear()


def measure(case: Case) -> float:
    """The tokens a second."""
    with _running(case) as (run, tokens):
        began = time.perf_counter()
        run()
        return tokens / (time.perf_counter() - began)


def profile(case: Case) -> dict[str, Any]:
    """The share of the time in which the GPU is busy, and each kernel's microseconds a step.

    A kernel that starts early, to wait for the one before, counts only from that one's end.
    """
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with _running(case) as (run, _), torch.profiler.profile(activities=activities) as trace:
        run()
    kernels = [e for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.end)
    times: dict[str, float] = collections.defaultdict(float)
    first = done = kernels[0].time_range.start
    for kernel in kernels:
        times[kernel.name] += kernel.time_range.end - max(kernel.time_range.start, done)
        done = kernel.time_range.end
    steps = DECODE_STEPS if case.phase == "decode" else 1
    each = {name: times[name] / steps for name in sorted(times, key=times.__getitem__)[::-1]}
    return {"busy": sum(times.values()) / (done - first), "kernels_us": each}


@contextlib.contextmanager
def _running(case: Case) -> Iterator[tuple[Callable[[], None], int]]:
    """Queues a case's requests. Gives what is to be timed, and the tokens that it processes."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine, decoding = _llm.llm_engine, case.phase == "decode"
    # Sequences that are prefilled first run ahead of the others by a few tokens.
    new_tokens = SETTLING_STEPS + DECODE_STEPS + 3 if decoding else 1
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    greedy.output_kind = RequestOutputKind.FINAL_ONLY
    length = PROMPT_TOKENS if decoding else PREFILL_TOKENS
    for number, prompt in enumerate(_prompts(case.sequences, length)):
        engine.add_request(str(number), prompt, greedy)

    def step(count: int) -> None:
        for _ in range(count):
            engine.step()

    def finish() -> None:
        while engine.has_unfinished_requests():
            engine.step()

    if decoding:
        step(SETTLING_STEPS)
        yield lambda: step(DECODE_STEPS), case.sequences * DECODE_STEPS
        finish()
    else:
        yield finish, case.sequences * length


def _prompts(count: int, length: int) -> list[dict[str, list[int]]]:
    draw, vocabulary = random.Random(count), range(_llm.model_config.get_vocab_size())
    return [{"prompt_token_ids": draw.choices(vocabulary, k=length)} for _ in range(count)]
