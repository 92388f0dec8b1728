"""Which card a call is prepared for, when one is named or forced, and which tables it gets."""

import dataclasses
import functools
import types

import jax
import pytest

import jmoe
from bench.models import STANDARD
from jmoe import device
from jmoe.device import CARDS, FORCE_VARIABLE, H100, Device
from jmoe.tuning import folders, runner
from jmoe.tuning.key import key_of
from tests.layers import call, make_case
from tests.pallas.test_compile import real_case
from tests.quantized import problem_of

CPU = Device("cpu", "cpu")


@pytest.fixture
def host(monkeypatch):
    """Sets the device that JAX seems to have."""
    monkeypatch.delenv(FORCE_VARIABLE, raising=False)
    return lambda card: monkeypatch.setattr(device, "_default", lambda: card)


def named(name):
    with jmoe.target(name):
        return device.current()


@pytest.mark.parametrize("name", ["A100", "A10", "L40S", "B200", "RTX5090"])
def test_an_h100_takes_a_named_cards_limits_and_keeps_its_own_sms(host, monkeypatch, name):
    host(H100)
    forced, card = named(name), CARDS[name]
    assert (forced.sm, forced.shared_bytes) == (card.sm, card.shared_bytes)
    assert (forced.cores, forced.bandwidth) == (132, H100.bandwidth)
    monkeypatch.setenv(FORCE_VARIABLE, name)
    assert device.current() == forced
    assert named("H200") == CARDS["H200"]


@pytest.mark.parametrize(
    ("found", "name"),
    [("A10", "A100"), ("A100", "L40S"), ("L40S", "RTX5090"), ("B200", "H100"), ("A100", "B200")],
)
def test_a_card_that_cannot_run_the_kernels_only_compiles_them(host, monkeypatch, found, name):
    host(CARDS[found])
    assert named(name) == CARDS[name]
    monkeypatch.setenv(FORCE_VARIABLE, name)
    with pytest.raises(ValueError, match=f"{FORCE_VARIABLE} is {name}, but the NVIDIA {found}"):
        device.current()


def test_a_forced_cpu_still_gets_xla_unless_the_kernels_are_asked_for(host, monkeypatch):
    host(CPU)
    assert named("A10") == CARDS["A10"]
    monkeypatch.setenv(FORCE_VARIABLE, "A10")
    [choice] = jmoe.explain(call, make_case())
    assert (choice.backend, choice.problem.device.sm) == ("xla", 86)


def test_an_unknown_forced_card_is_refused_with_the_known_ones(monkeypatch):
    monkeypatch.setenv(FORCE_VARIABLE, "a10")
    with pytest.raises(ValueError, match=r"JMOE_FORCE_CARD must be one of A100, A10, .*got 'a10'"):
        device.current()


def test_a_forced_card_is_tuned_under_a_key_that_no_real_card_has():
    forced, h100 = H100.forcing("A10"), types.SimpleNamespace(device_kind=H100.kind)
    assert runner.JaxRunner(h100).refusal(forced) is None
    assert runner.JaxRunner(h100).refusal(CARDS["A10"])
    key = key_of(problem_of(make_case(), device=forced), "pallas")
    assert key["device"] == "NVIDIA H100 80GB HBM3 as A10"
    assert folders.nearest_shipped(forced) is None


def hopper(kind):
    return Device("cuda", f"NVIDIA {kind}", "9.0", 114)


@pytest.mark.parametrize(
    ("kind", "bandwidth", "nearest"),
    [
        ("H100 80GB HBM3", 3.1e6, "H100"),
        ("H200", 4.4e6, "H200"),
        ("H100 PCIe", 1.8e6, "H100"),
        ("H100 NVL", 3.6e6, "H100"),
        ("H800", 3.1e6, "H100"),
        ("H20", 3.7e6, "H100"),
        ("H20-3e", 4.4e6, "H200"),
        ("H200 NVL", 4.4e6, "H200"),
        ("GH200 480GB", 3.7e6, "H100"),
        ("GH200 144G HBM3e", 4.5e6, "H200"),
        ("Unheard-of", 3.1e6, "H100"),
        ("H100 80GB HBM3 MIG 1g.10gb", 3.1e6, None),
    ],
)
def test_a_hopper_card_gets_its_bandwidth_and_the_nearest_table(kind, bandwidth, nearest):
    assert hopper(kind).bandwidth == bandwidth
    assert folders.nearest_shipped(hopper(kind)) == CARDS.get(nearest)


def choice_on(card, model=STANDARD[0], tokens=16, **options):
    with jmoe.target(card):
        return jmoe.explain(functools.partial(call, **options), real_case(model, tokens))[0]


def test_a_borrowed_tactic_serves_only_where_the_heuristic_would():
    pcie, own = hopper("H100 PCIe"), choice_on(H100)
    borrowed = choice_on(pcie)
    assert (borrowed.tactic, borrowed.source) == (own.tactic, "shipped")
    assert choice_on(H100, tokens=1024).source == "shipped"
    assert choice_on(CARDS["H200"], tokens=1024).source == "heuristic"
    assert choice_on(pcie, batch_invariant=True).source == "heuristic"
    strict = jmoe.use_tactics(jmoe.Table(), strict=True)
    with strict, jmoe.target(pcie), pytest.raises(ValueError, match="no table has a tactic"):
        jax.eval_shape(call, real_case(STANDARD[0], 16))


def test_no_hopper_table_reaches_another_generation():
    others = [card for card in CARDS.values() if card.sm != 90]
    others += [dataclasses.replace(H100, capability="8.6", forced="A10"), CPU]
    assert {folders.nearest_shipped(card) for card in others} == {None}
    shipped = {entry["key"]["device"] for table in folders.shipped_tables() for entry in table}
    assert shipped == {card.kind for card in folders.SHIPPED_CARDS}
