"""Choosing tactics: tables, their look-up, and the search that fills them."""

from jmoe.tuning.buckets import bucket_of, buckets

__all__ = ["bucket_of", "buckets"]
