"""Whatever a file holds, it loads or gets a one-line ValueError that names its folder.

For a longer search, set JMOE_FUZZ_TRIES.
"""

import copy
import functools
import json
import os
import random

import jax
import numpy as np
import pytest

import jmoe
from tests.checkpoint import adapters, quantisers, tiny

ODD_VALUES = [
    *(..., None, True, False, 0, -1, 1, 3, 2.5, 2**20, 10**400, float("nan"), float("inf")),
    *("", "8", "[", "a\nb", "\ud800", "x" * 5000, [], [None], [[1]], [-1], {}, {"a": {}}),
]
TRIES = int(os.environ.get("JMOE_FUZZ_TRIES", 80))


@pytest.fixture(scope="module", params=["plain", "int4", "fp8", "index", "adapter"])
def target(request, tmp_path_factory):
    """A JSON file, the start of the paths in it that matter, and a call that reads it."""
    kind, folder = request.param, tmp_path_factory.mktemp(request.param)
    options = {"max_shard_size": "1MB"} if kind == "index" else {}
    model = tiny.save(
        folder, family="deepseek_v3", changes={"moe_intermediate_size": 32}, **options
    )
    load = functools.partial(jmoe.load_layer, folder, 1)
    if kind == "adapter":
        patterns = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"down_proj": 2}}
        adapters.save(folder, model, **adapters.BOTH, **patterns)
        load = functools.partial(jmoe.load_lora, folder, 1, experts=load().experts)
        return folder / "adapter_config.json", "", load
    if kind == "index":
        return folder / "model.safetensors.index.json", "weight_map model.layers.1.mlp", load
    if kind != "plain":
        quantisers.export(folder, quantisers.int4 if kind == "int4" else quantisers.fp8_block)
    return folder / "config.json", "" if kind == "plain" else "quantization_config", load


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def replaced(document, path, value):
    """A value of `...` removes its key."""
    parent = document = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    if value is ...:
        del parent[path[-1]]
    return document


def is_refused(load, file, contents):
    original = file.read_bytes()
    file.write_bytes(contents)
    try:
        loaded = load()
    except ValueError as error:
        assert str(file.parent) in str(error) and len(str(error)) < 1000, contents
        assert len(str(error).splitlines()) == 1, contents
        return True
    finally:
        file.write_bytes(original)
    assert all(np.isfinite(np.asarray(a, np.float32)).all() for a in jax.tree.leaves(loaded))
    return False


def test_an_odd_value_anywhere(target):
    file, start, load = target
    document, rng = json.loads(file.read_text()), random.Random(0)
    places = [path for path in paths(document) if " ".join(map(str, path)).startswith(start)]
    changes = [(place, value) for place in places for value in ODD_VALUES]
    changed = (replaced(document, *c) for c in rng.sample(changes, min(TRIES, len(changes))))
    refusals = [is_refused(load, file, json.dumps(contents).encode()) for contents in changed]
    assert sum(refusals) > len(refusals) / 10


def test_a_file_that_is_no_json_object(target):
    file, _, load = target
    whole = file.read_bytes()
    for contents in b"", b"[]", b"null", b"\xff\0\1", b"[" * 10**5, b"1" * 5000, whole[:-9]:
        assert is_refused(load, file, contents)
    assert not is_refused(load, file, whole.decode().replace("\n", "\r\n").encode("utf-8-sig"))


def test_a_damaged_header(tmp_path):
    tiny.save(tmp_path, changes={"intermediate_size": 8, "num_hidden_layers": 1})
    file, rng = tmp_path / "model.safetensors", random.Random(0)
    whole, load = file.read_bytes(), functools.partial(jmoe.load_layer, tmp_path, 0)
    end = 8 + int.from_bytes(whole[:8], "little")
    for place in rng.choices(range(end), k=TRIES):
        is_refused(
            load, file, whole[:place] + rng.choice(b'0 9"x\xff').to_bytes() + whole[place + 1 :]
        )
        assert is_refused(load, file, whole[:place])
