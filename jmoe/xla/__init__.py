"""The portable backend: ordinary JAX operations, one tile of one expert's rows at a time."""
