"""Pallas, Triton and the oracle on the same inputs: interpreted on a CPU, compiled on a GPU."""

import dataclasses
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jmoe
import torch_bridge
from torch_bridge import triton_ref

TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
# vLLM's names, then jmoe's activation and gate.
ACTIVATIONS = {
    "silu": ("silu", "first"),
    "gelu": ("gelu", "first"),
    "gelu_tanh": ("gelu_tanh", "first"),
    "swigluoai": ("swiglu_oai", "interleaved"),
    "silu_no_mul": ("silu", None),
    "gelu_no_mul": ("gelu", None),
    "gelu_tanh_no_mul": ("gelu_tanh", None),
    "relu2_no_mul": ("relu2", None),
}


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int = 21
    experts: int = 4
    top_k: int = 2
    width: int = 128
    hidden: int = 192
    dtype: torch.dtype = torch.bfloat16
    activation: str = "silu"
    renormalize: bool = True
    skew: float = 0  # Added to the last expert's logit.
    biases: bool = False
    weight_on_input: bool = False
    sharded: bool = False  # Every other expert is elsewhere.
    ids: str = "routed"  # Or "wild": repeated, negative and too large.


# The Pallas interpreter takes many seconds over each case.
CASES = {
    "skewed": Case(skew=3, hidden=64),
    "gpt-oss": Case(activation="swigluoai", biases=True, dtype=torch.float16, hidden=64),
    "wild ids": Case(ids="wild", sharded=True, activation="relu2_no_mul", hidden=64),
}
GPU_CASES = {
    **CASES,
    "one token": Case(tokens=1, dtype=torch.float16, activation="gelu", renormalize=False),
    "one expert takes all": Case(tokens=300, top_k=1, skew=20, activation="gelu_tanh"),
    "llama-4": Case(top_k=1, weight_on_input=True, renormalize=False, sharded=True),
    "granite, skewed": Case(tokens=2000, experts=32, top_k=8, width=1024, hidden=512, skew=3),
    "many experts": Case(tokens=16, experts=160, top_k=6, width=320, dtype=torch.float16),
}


def make_inputs(case, device="cpu"):
    """x, w1, w2, the logits or else weights and ids, and the options, as vLLM takes them."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, scale=1.0, dtype=case.dtype):
        return (scale * torch.randn(shape, generator=generator)).to(device, dtype)

    wide = case.hidden * (2 if ACTIVATIONS[case.activation][1] else 1)
    # Large enough inputs to reach the clamps.
    x = normal(case.tokens, case.width, scale=4 if case.activation == "swigluoai" else 1)
    w1 = normal(case.experts, wide, case.width, scale=case.width**-0.5)
    w2 = normal(case.experts, case.width, case.hidden, scale=case.hidden**-0.5)
    options = {"activation": case.activation, "apply_router_weight_on_input": case.weight_on_input}
    if case.biases:
        bias1, bias2 = normal(case.experts, wide), normal(case.experts, case.width)
        options["quant_config"] = SimpleNamespace(w1_bias=bias1, w2_bias=bias2)
    choices = case.experts * (2 if case.sharded else 1)
    if case.sharded:
        every = torch.arange(choices, dtype=torch.int32, device=device)
        options["expert_map"] = torch.where(every % 2 == 1, every // 2, -1)
        options["global_num_experts"] = choices
    if case.ids == "wild":
        ids = torch.randint(-2, choices + 2, (case.tokens, case.top_k), generator=generator)
        ids[0] = choices - 1
        routing = (normal(*ids.shape, dtype=torch.float32), ids.to(device))
    else:
        logits = normal(case.tokens, choices, dtype=torch.float32)
        logits[:, -1] += case.skew
        routing = (logits, case.top_k, case.renormalize)
    return (x, w1, w2, *routing), options


def run_torch(module, case, device="cpu"):
    arguments, options = make_inputs(case, device)
    out = (module.fused_experts if case.ids == "wild" else module.fused_moe)(*arguments, **options)
    assert out.dtype == case.dtype and out.device.type == device
    return out.double().cpu().numpy()


def run_jax(module, case, **backend):
    def convert(tensor):
        if tensor is None or not tensor.is_floating_point():
            return None if tensor is None else jnp.asarray(tensor.numpy())
        return jnp.asarray(tensor.float().numpy().astype(jnp.dtype(str(tensor.dtype)[6:])))

    (x, w1, w2, *routing), options = make_inputs(case)
    biases = options.get("quant_config", SimpleNamespace(w1_bias=None, w2_bias=None))
    activation, gate = ACTIVATIONS[case.activation]
    experts = jmoe.Experts(
        convert(w1),
        convert(w2),
        bias1=convert(biases.w1_bias),
        bias2=convert(biases.w2_bias),
        activation=activation,
        gate=gate,
        layout="out_in",
        weight_on_input=case.weight_on_input,
    )
    options = {"expert_map": convert(options.get("expert_map")), **backend}
    if case.ids == "wild":
        routing = jmoe.Routing(*map(convert, routing))
        out = module.fused_experts(convert(x), routing, experts, **options)
    else:
        router = jmoe.Router(case.top_k, renormalize=case.renormalize)
        out = module.fused_moe(convert(x), convert(routing[0]), experts, router, **options)
    return np.asarray(out, np.float64)


def assert_parity(case, **outputs):
    """Each output is within the contract of the oracle, and so is each of the other."""
    oracle = run_jax(jmoe.reference, case)
    bound = TOLERANCES[case.dtype] * np.linalg.norm(oracle)
    assert bound > 0
    for name, out in outputs.items():
        assert np.linalg.norm(out - oracle) < bound, f"{name} differs from the oracle"
        assert np.linalg.norm(out - outputs["triton"]) < bound, f"{name} differs from Triton"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "wild ids")) for name in CASES]
)
def test_interpreted(name):
    case = CASES[name]
    pallas = run_jax(jmoe, case, backend="interpret")
    assert_parity(case, triton=run_torch(triton_ref, case), pallas=pallas)


@pytest.mark.gpu
@pytest.mark.parametrize("case", GPU_CASES.values(), ids=GPU_CASES)
def test_compiled(case):
    triton, pallas = (run_torch(module, case, "cuda") for module in (triton_ref, torch_bridge))
    assert_parity(case, triton=triton, pallas=pallas)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_triton_activations(activation):
    case = Case(5, 2, 2, 24, 40, torch.float32, activation)
    assert_parity(case, triton=run_torch(triton_ref, case))


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.builds(
        Case,
        tokens=st.integers(1, 40),
        top_k=st.integers(1, 4),
        width=st.integers(8, 140),
        hidden=st.integers(8, 70),
        dtype=st.sampled_from(list(TOLERANCES)),
        renormalize=st.booleans(),
        skew=st.just(9),
        biases=st.booleans(),
        weight_on_input=st.booleans(),
        sharded=st.booleans(),
        ids=st.sampled_from(["routed", "wild"]),
    ).filter(lambda case: not (case.biases and case.weight_on_input))
)
def test_triton_at_any_size(case):
    assert_parity(case, triton=run_torch(triton_ref, case))
