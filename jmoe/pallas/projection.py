"""From a caller's weights, plain or quantised, to what the GEMM takes."""

from collections.abc import Sequence

from jmoe.experts import Weight, in_out, other_layout
from jmoe.pallas.quant.weights import quantized_weights
from jmoe.pallas.weights import DenseWeights, Part, Weights
from jmoe.quant.weight import QuantizedWeight


def forward_weights(
    arrays: Sequence[Weight], layout: str, offsets: Sequence[int] = (0,), streamed: bool = False
) -> Weights:
    """A part for each of a pair of arrays, or for each of the `offsets` in one."""
    parts = [Part((arrays[0],), offset) for offset in offsets]
    if len(arrays) > 1:
        parts = [Part((array,)) for array in arrays]
    width = in_out(arrays[0], layout)[1] * len(arrays) // len(parts)
    if isinstance(arrays[0], QuantizedWeight):
        return quantized_weights(parts, width, transposed=False, streamed=streamed)
    return DenseWeights(tuple(parts), width, streamed, layout)


def transposed_weights(arrays: Sequence[Weight], layout: str) -> Weights:
    """For the gradient of the inputs, given that of all the arrays' outputs side by side."""
    parts, width = (Part(tuple(arrays)),), in_out(arrays[0], layout)[0]
    if isinstance(arrays[0], QuantizedWeight):
        return quantized_weights(parts, width, transposed=True, streamed=False)
    return DenseWeights(parts, width, False, other_layout(layout))
