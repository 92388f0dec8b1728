"""Compiling every bucket before it is needed."""

import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterable

from tqdm.auto import tqdm

from jmoe.tuning import buckets
from jmoe.tuning.resolve import tuning_ahead
from jmoe.tuning.scope import Scope
from jmoe.tuning.workers import Workers
from torch_bridge.runtime.bucket import Bucket, Signature, bucket_for
from torch_bridge.runtime.tracing import Variant


@dataclasses.dataclass(eq=False)
class _Warmup:
    max_tokens: int
    rehearsing: int | None = None  # The thread whose calls compile but do not run.
    tokens: int = 0  # The count that the function was last called with.
    seen: set[Hashable] = dataclasses.field(default_factory=set)
    started: list[tuple[Bucket, Scope, Variant]] = dataclasses.field(default_factory=list)
    workers: Workers = dataclasses.field(default_factory=Workers)

    def start(
        self, signature: Signature, sizes: Iterable[int], scope: Scope, variant: Variant
    ) -> None:
        for size in sizes:
            bucket = bucket_for(signature.with_tokens(size))
            bucket.start(scope, variant, self.workers)
            self.started.append((bucket, scope, variant))

    def wait(self) -> None:
        for bucket, scope, variant in self.started:
            bucket.executable(scope, variant).wait()


# All threads share this list, since autograd runs backward passes on threads of its own.
warming: list[_Warmup] = []


def call_each_bucket(fn: Callable[[int], object], max_tokens: int) -> None:
    """Calls `fn` at each bucket's size, and starts the later buckets during its second call."""
    counts, state = buckets(max_tokens), _Warmup(max_tokens)
    # The bar shows only on a terminal, and only once there has been something to wait for.
    progress = tqdm(counts, "compiling", unit="bucket", delay=1, leave=False, disable=None)
    warming.append(state)
    try:
        with tuning_ahead(max_tokens):
            for tokens in progress:
                state.tokens = min(tokens, max_tokens)
                fn(state.tokens)
        state.wait()
    finally:
        warming.remove(state)
        state.workers.close(cancel=True)


def start_warmup(fn: Callable[[], object], max_tokens: int) -> Callable[[], None]:
    """Starts to compile every bucket up to `max_tokens` rows for each op that `fn()` calls.

    The ops do not run, so a server can call this before it has loaded its weights. Their results
    are undefined and take no gradient. A later call of an op waits for its own bucket alone. Call
    the returned function before a CUDA graph is captured: it waits for all of them, and until the
    workers have ended.
    """
    state = _Warmup(max_tokens, rehearsing=threading.get_ident())
    warming.append(state)
    try:
        with tuning_ahead(max_tokens):
            fn()
    finally:
        warming.remove(state)
        closing = threading.Thread(target=state.workers.close, kwargs={"cancel": False})
        closing.start()

    def wait() -> None:
        state.wait()
        closing.join()

    return wait


def note(signature: Signature, rows: int, scope: Scope, variant: Variant) -> bool:
    """Tells the warm-ups in progress of a call on `rows` rows. Returns whether to run the call."""
    call = signature.with_tokens(0), variant
    for state in tuple(warming):
        if state.rehearsing == threading.get_ident():
            state.start(signature, buckets(state.max_tokens), scope, variant)
            return False
        if state.tokens == 1:
            state.seen.add((call, 2 * rows))
        elif state.tokens == 2 and (call, rows) in state.seen:
            state.seen.discard((call, rows))
            state.start(signature, buckets(state.max_tokens * rows // 2, rows), scope, variant)
    return True
