"""Quantised weights for the GEMM's main loop, with a module for each family of formats."""
