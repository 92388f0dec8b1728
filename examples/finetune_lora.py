"""Fine-tune a LoRA adapter on a real Granite layer whose experts are frozen in 4 bits.

The adapter learns to win back what quantising lost: its target is the bfloat16 layer's output, on
the hidden states that the model gives that layer for a public text.

python -m examples.finetune_lora
python -m examples.finetune_lora --format nvfp4 --rank 32
"""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jmoe
from examples import granite

BATCH = 256  # Also the length of a passage, and how many tokens are held out.
REPORT_EVERY = 20


def hidden_states(index: int, count: int) -> Array:
    """[count, D]: what layer `index`'s experts are given."""
    model, seen = granite.load_model().model, []
    del model.layers[index + 1 :]
    block = model.layers[index].block_sparse_moe
    block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].numpy()))
    for layer in model.layers:
        layer.float()  # Most CPUs multiply bfloat16 slowly.
    for passage in granite.load_tokens(count).split(BATCH):
        model(passage[None], use_cache=False)
    return jnp.asarray(np.concatenate(seen), jnp.bfloat16)


def new_adapter(experts: jmoe.Experts, rank: int) -> jmoe.LoRA:
    """One float32 adapter for quantised experts. Each b is zero, so at first it changes nothing."""
    count, model, hidden = experts.w2.shape
    first, second = jax.random.split(jax.random.key(0))
    return jmoe.LoRA(
        a1=jax.random.normal(first, (1, count, rank, model)) * model**-0.5,
        b1=jnp.zeros((1, count, 2 * hidden, rank)),
        a2=jax.random.normal(second, (1, count, rank, hidden)) * hidden**-0.5,
        b2=jnp.zeros((1, count, model, rank)),
    )


@jax.jit
def loss(lora: jmoe.LoRA, layer: jmoe.Layer, x: Array, target: Array) -> Array:
    """The mean of the tokens' squared relative errors."""
    y, target = layer(x, lora=lora).astype(jnp.float32), target.astype(jnp.float32)
    return jnp.mean(jnp.sum((y - target) ** 2, axis=-1) / jnp.sum(target**2, axis=-1))


def fine_tune(
    layer: jmoe.Layer, x: Array, target: Array, rank: int, steps: int
) -> Iterator[tuple[int, jmoe.LoRA]]:
    """Yields the adapter at the start, every so often, and at the end."""
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-3, steps))
    lora = new_adapter(layer.experts, rank)
    state = optimizer.init(lora)

    @jax.jit
    def update(lora: jmoe.LoRA, state: optax.OptState, *batch: object) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(lora, *batch), state)
        return optax.apply_updates(lora, updates), state

    yield 0, lora
    for step, rows in enumerate(np.random.default_rng(0).integers(len(x), size=(steps, BATCH)), 1):
        lora, state = update(lora, state, layer, x[rows], target[rows])
        if step % REPORT_EVERY == 0 or step == steps:
            yield step, lora


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--format", default="int4", choices=("int4", "mxfp4", "nvfp4"))
    for name, default in {"layer": 12, "rank": 16, "steps": 60, "tokens": 4096}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(argv)
    if args.tokens < 2 * BATCH or min(args.rank, args.steps) < 1:
        parser.error(f"--tokens must be at least {2 * BATCH}, and --rank and --steps at least 1")

    exact = jmoe.load_layer(granite.MODEL, args.layer)
    layer = dataclasses.replace(exact, experts=exact.experts.quantize(args.format))
    x = hidden_states(args.layer, args.tokens)
    target = exact(x)
    train, seen, held_out = slice(-BATCH), slice(BATCH), slice(-BATCH, None)
    for step, lora in fine_tune(layer, x[train], target[train], args.rank, args.steps):
        on_seen, on_held_out = (loss(lora, layer, x[r], target[r]) for r in (seen, held_out))
        print(f"step {step:4}  training loss {on_seen:.5f}  held out {on_held_out:.5f}", flush=True)


if __name__ == "__main__":
    main()
