"""Token counts that share a tactic."""

import operator


def bucket_of(tokens: int) -> int:
    """Rounds a token count up to its bucket. An empty batch belongs to bucket 1.

    Buckets are the powers of two to 256, steps of 256 to 2048, steps of 512 to 4096, and then
    powers of two again: the steps are fine where a layer turns from memory- to compute-bound.
    """
    tokens = _integer("tokens", tokens)
    if tokens < 0:
        raise ValueError(f"tokens must be at least 0, got {tokens}.")
    if 256 < tokens <= 4096:
        step = 256 if tokens <= 2048 else 512
        return -(-tokens // step) * step
    return 1 << max(tokens - 1, 0).bit_length()


def buckets(max_tokens: int, min_tokens: int = 1) -> tuple[int, ...]:
    """The buckets of every token count from `min_tokens` to `max_tokens`, ascending."""
    max_tokens, min_tokens = _integer("max_tokens", max_tokens), _integer("min_tokens", min_tokens)
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be at least 1, got {max_tokens}.")
    if not 0 <= min_tokens <= max_tokens:
        raise ValueError(
            f"min_tokens must lie between 0 and max_tokens={max_tokens}, got {min_tokens}. "
            "The order of the arguments is (max_tokens, min_tokens)."
        )
    found = [bucket_of(min_tokens)]
    while found[-1] < max_tokens:
        found.append(bucket_of(found[-1] + 1))
    return tuple(found)


def _integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None
