"""DeepSeek-V3's layer compiled for H100s, which needs none, and a run on the GPUs at hand.

Run as a module, this prints the manual's table of memory.
"""

import functools
import math
import re
from pathlib import Path

import jax
import pytest
from jax import ShapeDtypeStruct
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jmoe
from jmoe.arguments import layer_operands
from jmoe.parallel import api
from jmoe.parallel.layout import Layout
from jmoe.transforms.passes import Options
from tests.layers import Case, assert_trained, pull_back
from tests.pallas.offline import h100s, lower_for_h100
from tests.parallel.meshes import (
    collectives,
    layer_on,
    mesh_of,
    routed_case,
    routings,
    stored,
    training_on,
)

MANUAL = Path(__file__).parents[2] / "docs" / "parallel.md"
E, K, D, F = 256, 8, 7168, 2048


def deepseek_v3(passes, gpus, tokens_each):
    mesh, tokens = mesh_of(devices=h100s(gpus), expert=gpus), gpus * tokens_each
    function = training_on if "backward" in passes else layer_on
    x, w1, w2 = (ShapeDtypeStruct(s, "bfloat16") for s in ((tokens, D), (E, 2 * F, D), (E, D, F)))
    routing = jmoe.Routing(*(ShapeDtypeStruct((tokens, K), t) for t in ("float32", "int32")))
    case = Case(x, jmoe.Experts(w1, w2, layout="out_in"), None, None, x, routing)
    case = stored(case, mesh, put=lambda shape, sharding: shape.update(sharding=sharding))
    if "fp8_block" in passes:
        experts = jax.eval_shape(lambda experts: experts.quantize("fp8_block"), case.experts)
        experts = jax.tree.map(lambda shape: shape.update(sharding=case.x.sharding), experts)
        case = case._replace(experts=experts)
    if "adapters" in passes:
        rank, split = 16, NamedSharding(mesh, P(None, "expert"))
        shapes = (rank, D), (2 * F, rank), (rank, F), (D, rank)
        lora = jmoe.LoRA(*(ShapeDtypeStruct((1, E, *s), "float32", sharding=split) for s in shapes))
        ids = ShapeDtypeStruct((tokens,), "int32", sharding=case.x.sharding)
        case = case._replace(lora=lora, adapter_ids=ids)
    return lower_for_h100(function(mesh), case).compile()


def gibibytes(executable):
    memory = executable.memory_analysis()
    kinds = "argument", "output", "temp"
    return [getattr(memory, f"{kind}_size_in_bytes") / 2**30 for kind in kinds]


ADAPTERS = "Forward and backward of adapters on fp8_block"


@pytest.mark.parametrize(
    "passes", [ADAPTERS, pytest.param("Forward and backward", marks=pytest.mark.slow)]
)
def test_deepseek_v3_moves_no_weights_and_takes_the_stated_memory(passes):
    tokens = 4096
    executable = deepseek_v3(passes, 8, tokens)
    found = collectives(executable)
    assert {name for name, _ in found} == {"all-gather", "ragged-all-to-all"}
    assert [size for name, size in found if name == "all-gather"] == [8 * 8]  # The counts.
    text = executable.as_text()
    assert "mosaic_gpu" in text
    assert ("up_lora_gradient" in text) == (passes == ADAPTERS)
    assert f"[{E // 8},{D},{F}]" in text
    assert f"[{E},{D},{F}]" not in text
    entry = text[text.index("\nENTRY") :]
    filled = re.findall(r"%\S*(?:broadcast|copy)\S* = \(?\w+\[([\d,]+)\]", entry)
    assert all(math.prod(map(int, shape.split(","))) < tokens * D for shape in filled)
    row = re.search(rf"^\| {passes} \| 8 \| 4096 (.*)", MANUAL.read_text("utf-8"), re.M)
    stated = [float(number) for number in re.findall(r"[\d.]+", row[1])]
    assert gibibytes(executable) == pytest.approx(stated, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("exchange", ["all_to_all", "all_gather"])
def test_the_kernels_behind_each_exchange(exchange):
    mesh = mesh_of(devices=jax.devices(), expert=jax.device_count())
    # `sharded_experts` would leave the collectives out on a single GPU.
    layout = Layout(mesh, expert=("expert",), model=(), tokens=(("expert",),))

    def layer(case):
        operands = layer_operands(case.x, case.routing, case.experts)
        return api._on_mesh(Options.capture("pallas"), layout, exchange, operands)

    step = jax.jit(functools.partial(pull_back, layer))
    sizes = {"tokens": 72 * mesh.size, "count": 4 * mesh.size, "model": 128, "hidden": 192}
    for case in routings(routed_case(dtype="bfloat16", biases=True, **sizes)):
        assert_trained(step(stored(case, mesh)), case)


if __name__ == "__main__":
    for setting in [
        ("Forward", 8, 16),
        ("Forward", 8, 4096),
        ("Forward, fp8_block", 8, 4096),
        ("Forward and backward", 8, 4096),
        (ADAPTERS, 8, 4096),
        ("Forward and backward", 32, 4096),
        ("Forward and backward", 256, 512),
    ]:
        cells = *setting, *(f"{size:.2f}" for size in gibibytes(deepseek_v3(*setting)))
        print("|", " | ".join(map(str, cells)), "|", flush=True)
