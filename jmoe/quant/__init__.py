"""Quantised weights: the type that holds them, and a module for each family of formats."""
