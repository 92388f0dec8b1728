"""One MoE layer out of a Hugging Face checkpoint."""

from jmoe.checkpoint.config import LayerConfig, read_config
from jmoe.checkpoint.layer import Layer, load_layer

__all__ = ["Layer", "LayerConfig", "load_layer", "read_config"]
