"""A checkpoint's tokenizer and first layers in transformers, with none of its own code run."""

import contextlib
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from jmoe.checkpoint.block import find_block
from jmoe.checkpoint.config import parse_config
from jmoe.checkpoint.files import CONFIG, Checkpoint

# Keys that end so can name code to fetch and run, or other files to load.
_UNSAFE = ("auto_map", "_implementation", "_implementation_internal", "transformers_weights")


@contextlib.contextmanager
def blaming(cause: str) -> Iterator[None]:
    """A bad file makes transformers raise errors of any type, down to a bare Exception."""
    try:
        yield
    except Exception as error:
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
        raise ValueError(f"{cause} ({reason}).") from error


def tokenize(model: str, text: str) -> list[int]:
    """Raises a ValueError if the tokenizer is absent, or is code that came with the checkpoint."""
    import transformers

    config = _text_config(Checkpoint(model))
    with blaming(f"{model} has no tokenizer that transformers can use without the model's code"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model, config=config, trust_remote_code=False
        )
        ids = tokenizer(text).input_ids
        # With no files, transformers may build a tokenizer that has only its special tokens.
        if not set(ids) - set(tokenizer.all_special_ids):
            raise ValueError("it made no tokens of the text")
    return ids


def seeded_ids(model: str, count: int) -> list[int]:
    checkpoint = Checkpoint(model)
    vocabulary = _text_config(checkpoint).vocab_size
    with blaming(f"{model}'s {CONFIG} has no usable vocab_size"):
        return np.random.default_rng(0).integers(vocabulary, size=count).tolist()


def first_layers(checkpoint: Checkpoint, last: int, dtype: str) -> Any:
    """The text model as far as layer `last`. Given a name, transformers would fetch every shard."""
    import torch
    import transformers

    stack, _ = find_block(checkpoint, parse_config(checkpoint), last)
    root = stack.removesuffix(stack.split(".")[-2] + ".")
    starts = {f"{stack}{index}.": f"layers.{index}." for index in range(last + 1)}
    starts[f"{root}embed_tokens."] = "embed_tokens."
    names = {
        name: short + name.removeprefix(start)
        for name in checkpoint.shards
        for start, short in starts.items()
        if name.startswith(start)
    }
    checkpoint.fetch(names)
    tensors = {short: _to_torch(checkpoint.tensor(name)) for name, short in names.items()}
    config = _text_config(checkpoint)
    config.num_hidden_layers = last + 1
    model_class: Any = transformers.MODEL_MAPPING[type(config)]
    with blaming(f"transformers cannot build the model in {checkpoint.name}'s {CONFIG}"):
        network, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    misfits = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if misfits := misfits - {"norm.weight"}:  # The last norm comes after the block.
        raise ValueError(
            f"{checkpoint.name} has no {root}{min(misfits)} that fits its {CONFIG}, so the layer's "
            "input cannot be recorded."
        )
    return network


def _text_config(checkpoint: Checkpoint) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    family, top = parse_config(checkpoint).family, checkpoint.config.values
    values = top[family.section] if family.section else top
    # The weights that are read are plain, whatever the settings of a dequantised copy say.
    dropped = (*_UNSAFE, "quantization_config")
    values = {key: value for key, value in values.items() if not key.endswith(dropped)}
    values["model_type"] = family.architecture or top["model_type"]
    with blaming(f"transformers refuses {checkpoint.name}'s {CONFIG}"):
        return transformers.AutoConfig.for_model(**values)


def _to_torch(array: np.ndarray) -> Any:
    import torch

    contents = torch.tensor(array.reshape(-1).view(np.uint8))
    return contents.view(getattr(torch, array.dtype.name)).reshape(array.shape)
