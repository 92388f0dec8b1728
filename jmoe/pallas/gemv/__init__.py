"""A lone token's projections and a router's, which are bound by latency and not by arithmetic."""
