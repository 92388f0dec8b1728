"""JSON files with one odd value in them. For a longer search, set JMOE_FUZZ_TRIES."""

import json
import os
import random

TRIES = int(os.environ.get("JMOE_FUZZ_TRIES", 80))
NO_OBJECTS = b"", b"[]", b"null", b"\xff\0\1", b"[" * 10**5, b"1" * 5000
_DEEP = "Stands for an object that `json` can read, but Python cannot walk."
_VALUES = [
    *(..., None, True, False, 0, -1, 1, 3, 2.5, 2**20, 10**400, float("nan"), float("inf")),
    *("", "8", "[", "a\nb", "\ud800", "x" * 5000, [], [None], [[1]], [-1], {}, {"a": {}}, _DEEP),
]


def odd_versions(contents, start="", tries=TRIES):
    """Each has one value changed or removed, at a path whose words begin with `start`."""
    places = [p for p in _paths(json.loads(contents)) if " ".join(map(str, p)).startswith(start)]
    changes = [(place, value) for place in places for value in _VALUES]
    for (*parents, last), value in random.Random(0).sample(changes, min(tries, len(changes))):
        parent = document = json.loads(contents)
        for key in parents:
            parent = parent[key]
        parent[last] = value
        if value is ...:
            del parent[last]
        yield json.dumps(document).replace(f'"{_DEEP}"', '{"a":' * 1200 + "1" + "}" * 1200).encode()


def _paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from _paths(value[key], (*path, key))
