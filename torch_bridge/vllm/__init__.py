"""vLLM's MoE functions, by its names, parameters and defaults. vLLM itself is not imported."""
