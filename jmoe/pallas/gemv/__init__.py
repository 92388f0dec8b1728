"""The projections of a lone token, which are bound by latency and not by the tensor cores."""
