"""The kernels for LoRA adapters. `adapters.py` puts them into a layer."""
