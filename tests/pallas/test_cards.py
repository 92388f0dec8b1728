"""What the kernels become for each card. None of this needs one."""

import functools
import itertools
import re

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from bench.models import FORMATS, ODD_WIDTHS, STANDARD, sized
from jmoe import device
from jmoe.pallas.gemm.tactic import LayerTactic
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.launch import Target, block_index, cluster_rank, launch
from tests.layers import call, make_case, pull_back
from tests.pallas.launches import recorded
from tests.pallas.offline import compile_for, lower_for
from tests.pallas.test_compile import real_case, train
from tests.quantized import with_adapters

ARRAY = jax.ShapeDtypeStruct((128,), "float32")


def copy(array, scratch=(), **options):
    def body(source_gmem, out_gmem, _):
        intrinsics.follow_previous_kernel()
        place = intrinsics.thread_index() + block_index() + cluster_rank()
        intrinsics.store(out_gmem, place, value=intrinsics.load(source_gmem, place))

    target = Target(False, 1, card=device.current())
    return launch(body, array, ARRAY, scratch, name="copy", target=target, blocks=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "on", "sm"),
    [*((name, None, card.sm) for name, card in device.CARDS.items()), ("A10", "H100", 90)],
)
def test_a_kernel_is_compiled_for_its_card(name, on, sm):
    compiled = compile_for(name, copy, ARRAY, on=on)
    assert set(re.findall(r"(?:\.target |for ')sm_(\d+)", compiled.text)) == {str(sm)}
    assert list(compiled.spills.values()) == [0]


@pytest.mark.parametrize(("name", "fenced"), [("A100", False), ("H100", True), ("B200", True)])
def test_mosaic_lowers_for_the_card_that_was_traced_for(name, fenced):
    with device.target(name):
        traced = jax.jit(copy).trace(ARRAY)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("fence.mbarrier_init" in text) == fenced


def test_a_kernel_is_held_to_its_cards_shared_memory_even_on_a_larger_card():
    def taking(kib, *more):
        return functools.partial(copy, scratch=[plgpu.SMEM((kib, 1024), "int8"), *more])

    lower_for("A10", taking(99), ARRAY)
    lower_for("A100", taking(100), ARRAY)
    with pytest.raises(ValueError, match=r"needs 101384 bytes .* NVIDIA A10 may have 101376"):
        lower_for("A10", taking(99, plgpu.Barrier()), ARRAY)


def test_a_card_without_clusters_refuses_them():
    with pytest.raises(ValueError, match="clusters, which the NVIDIA L40S lacks"):
        lower_for("L40S", functools.partial(copy, cluster=2), ARRAY)


def test_the_smallest_card_takes_its_most_experts_and_refuses_more():
    layer = functools.partial(call, backend="pallas")
    with recorded(device.CARDS["A10"]) as launches:
        jax.eval_shape(layer, real_case(sized(3072, 64, 64, 64), 16))
        with pytest.raises(ValueError, match="at most 3072 experts on the NVIDIA A10"):
            jax.eval_shape(layer, real_case(sized(3073, 64, 64, 64), 16))
    assert launches[0].name == "route_and_plan"


@pytest.mark.parametrize("tokens", [1, 3000])
def test_adapters_of_the_highest_rank_fit_the_smallest_card(tokens):
    ids = jax.ShapeDtypeStruct((tokens,), "int32")
    case = with_adapters(make_case(tokens), ids, ranks=(512, 512), pairs=("a1", "b1"))
    with recorded(device.CARDS["A10"]) as launches:
        jax.eval_shape(
            functools.partial(pull_back, functools.partial(call, backend="pallas")), case
        )
    assert {"up_lora", "down_lora_gradient"} <= {launch.name for launch in launches}


@pytest.mark.parametrize(
    ("tile", "reason"),
    [
        (Tile(64, 128, consumers=2, turns=True), "turns must be one of"),
        (Tile(64, 128, cluster=2), "cluster must be one of"),
        (Tile(128, 128, depth=128, consumers=2), "holds fewer than 3 stages"),
    ],
)
def test_a_tile_that_only_hopper_runs_is_refused_with_its_reason(tile, reason):
    with device.target(device.CARDS["A10"]), pytest.raises(ValueError, match=reason):
        call(make_case(), backend="interpret", tactic=LayerTactic(tile, tile))


def layer_of(format, tokens=8192, model=STANDARD[1], dtype="bfloat16"):
    """A real layer. The largest batch, which gets the tallest tiles, is trained too."""
    case = functools.partial(real_case, model._replace(format=format), tokens, dtype)
    return train if tokens == 8192 else call, case


LAYERS = {
    **{format: layer_of(format) for format in FORMATS},
    "float16": layer_of("bf16", dtype="float16"),
    "decoding": layer_of("int4", 1),
    "odd-widths": layer_of("bf16", 1024, ODD_WIDTHS[3]),
}
# Each card's quick layers include one that is close to its limit of registers.
QUICK_LAYERS = {
    "A100": ("bf16", "mxfp4"),
    "A10": ("fp8_block", "decoding"),
    "L40S": ("int4", "odd-widths"),
    "B200": ("float16",),
    "RTX5090": ("fp8_channel",),
}


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        pytest.param(name, layer, marks=() if layer in QUICK_LAYERS[name] else pytest.mark.slow)
        for name, layer in itertools.product(QUICK_LAYERS, LAYERS)
    ],
)
def test_a_real_layer_compiles_for_each_card_with_no_spill(name, layer):
    """ptxas refuses any instruction that its target lacks."""
    function, case = LAYERS[layer]
    compiled = compile_for(name, function, case())
    assert set(re.findall(r"for 'sm_(\d+)", compiled.text)) == {str(device.CARDS[name].sm)}
    assert "mma.sync" in compiled.text and "wgmma" not in compiled.text
    assert not {kernel: size for kernel, size in compiled.spills.items() if size}
