"""The kernels that round master weights, and make the operands of a backward pass in fp8."""
