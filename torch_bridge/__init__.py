"""jmoe for PyTorch."""
