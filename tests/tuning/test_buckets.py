import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jmoe.tuning import bucket_of, buckets

TO_8192 = (
    *(1, 2, 4, 8, 16, 32, 64, 128, 256),
    *(512, 768, 1024, 1280, 1536, 1792, 2048),
    *(2560, 3072, 3584, 4096, 8192),
)
EVERY = (*TO_8192, *(2**power for power in range(14, 41)))


def test_there_are_21_buckets_to_8192():
    assert buckets(8192) == TO_8192


@pytest.mark.parametrize("tokens, bucket", [(0, 1), (3, 4), (384, 512), (1536, 1536), (4097, 8192)])
def test_examples(tokens, bucket):
    assert bucket_of(tokens) == bucket_of(np.int64(tokens)) == bucket


@settings(max_examples=300)
@given(st.integers(1, 9000) | st.integers(1, 2**40))
def test_a_count_gets_the_least_bucket_that_holds_it(tokens):
    assert bucket_of(tokens) == min(bucket for bucket in EVERY if bucket >= tokens)


@given(st.integers(1, 20000), st.integers(1, 20000))
def test_buckets_are_exactly_those_of_the_counts_in_range(a, b):
    least, most = sorted((a, b))
    assert buckets(most, least) == tuple(sorted({*map(bucket_of, range(least, most + 1))}))


@pytest.mark.parametrize("limits", [(0,), (-5,), (0, 0), (4, 5), (4, -1)])
def test_an_empty_range_is_an_error(limits):
    with pytest.raises(ValueError, match=r"m(ax|in)_tokens must"):
        buckets(*limits)


def test_counts_are_whole_and_not_negative():
    with pytest.raises(TypeError, match="must be an integer"):
        bucket_of(2.5)
    with pytest.raises(ValueError, match="at least 0"):
        bucket_of(-1)
