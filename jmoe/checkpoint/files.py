"""A checkpoint's files, in a folder or on the hub. Only those that are asked for are fetched."""

import contextlib
import functools
import importlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jax import Array

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def _extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"Checkpoints need {package}. In jmoe's checkout: pip install '.[checkpoints]'."
        ) from error


class Checkpoint:
    def __init__(self, folder_or_hub_id: str | os.PathLike[str]) -> None:
        self.name = os.fspath(folder_or_hub_id)
        folder = Path(self.name).expanduser()
        self._folder = folder if self.name and folder.is_dir() else None
        self._revision: str | None = None
        could_be_id = isinstance(folder_or_hub_id, str) and _HUB_ID.fullmatch(self.name)
        if self._folder is None and (folder.is_file() or not could_be_id):
            raise ValueError(
                f"Expected a folder that holds {CONFIG}, or a hub id such as 'owner/model', but "
                f"{self.name!r} {'is a file' if folder.is_file() else 'does not exist'}."
            )

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return _read_json(self._require(CONFIG))

    def tensor(self, names: Sequence[str]) -> Array:
        """The first of `names` that the checkpoint holds. No other tensor is read."""
        for name in names:
            if name in self._shards:
                with _open(self._require(self._shards[name])) as shard:
                    return shard.get_tensor(name)
        raise ValueError(f"{self.name} has no tensor named {' or '.join(names)}.")

    @functools.cached_property
    def _shards(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if path := self._find(WEIGHTS):
            with _open(path) as weights:
                return dict.fromkeys(weights.keys(), WEIGHTS)
        if not (path := self._find(INDEX)):
            raise ValueError(
                f"Found neither {WEIGHTS} nor {INDEX} in {self.name}. Only safetensors are read: "
                "transformers' save_pretrained converts other formats."
            )
        shards = _read_json(path).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(f, str) for f in shards.values()):
            raise ValueError(f"{path} must have a weight_map from tensor names to file names.")
        return shards

    def _require(self, name: str) -> Path:
        if path := self._find(name):
            return path
        advice = "" if self._folder else " It is no folder here: check the id and the connection."
        raise ValueError(f"Found no {name} in {self.name}.{advice}")

    def _find(self, name: str) -> Path | None:
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        hub, errors = _extra("huggingface_hub"), _extra("huggingface_hub.errors")
        try:
            path = Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise ValueError(
                f"{self.name} is no folder here, and the hub answered "
                f"{error.response.status_code} when asked for its {name}. Check the name; a "
                "private or gated model needs `hf auth login`."
            ) from error
        # The first file's snapshot folder is named after its commit, which the rest must share.
        self._revision = self._revision or path.parent.name
        return path


def _read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects UTF-8, UTF-16 and a byte-order mark.
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}.")
    return value


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    safetensors = _extra("safetensors")
    try:
        with safetensors.safe_open(path, framework="flax") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"Cannot read {path}: {error}. If it is cut short or a Git LFS pointer, fetch it again."
        ) from None
