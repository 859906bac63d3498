"""The LSTM and GRU cells that only CUDA graphs hold. A workspace keeps the gates for the backward pass."""

from __future__ import annotations

from typing import Any

from fuser.capture.lowerings.activations import sigmoid, sigmoid_backward, tanh_backward
from fuser.capture.registry import Site, aten, lowers, widen
from fuser.ir.graph import Tensor, apply, reduce
from fuser.ir.relayouts import cat, narrow


def _chunks(x: Tensor, count: int, bias: Tensor | None = None) -> list[Tensor]:
    x, width = widen(x) if bias is None else widen(x) + widen(bias), x.shape[1] // count
    return [narrow(x, 1, width * k, width) for k in range(count)]


def _bias_gradient(gates: Tensor, has_bias: bool) -> Tensor | None:
    return reduce("sum", gates, [0])[0] if has_bias else None


@lowers(aten._thnn_fused_lstm_cell)
def lstm_cell(
    site: Site, inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    i, f, g, o = (a + b for a, b in zip(_chunks(inputs, 4, input_bias), _chunks(hidden, 4, hidden_bias)))
    i, f, g, o = sigmoid(i), sigmoid(f), apply("tanh", g), sigmoid(o)
    cell = f * widen(cell) + i * g
    return o * apply("tanh", cell), cell, cat([i, f, g, o], 1)


@lowers(aten._thnn_fused_lstm_cell_backward_impl)
def lstm_cell_backward(
    site: Site, hidden_grad: Any, cell_grad: Any, old: Tensor, new: Tensor, workspace: Tensor, has_bias: bool
) -> Any:
    i, f, g, o = _chunks(workspace, 4)
    hidden_grad, cell_grad = (site.widen(grad or 0) for grad in (hidden_grad, cell_grad))
    squashed = apply("tanh", widen(new))
    cell_grad = cell_grad + tanh_backward(hidden_grad * o, squashed)
    parts = [
        sigmoid_backward(cell_grad * g, i),
        sigmoid_backward(cell_grad * widen(old), f),
        tanh_backward(cell_grad * i, g),
        sigmoid_backward(hidden_grad * squashed, o),
    ]
    gates = cat(parts, 1)
    return gates, cell_grad * f, _bias_gradient(gates, has_bias)


@lowers(aten._thnn_fused_gru_cell)
def gru_cell(
    site: Site, inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    (in_r, in_z, in_n), (h_r, h_z, h_n) = _chunks(inputs, 3, input_bias), _chunks(hidden, 3, hidden_bias)
    reset, keep, state = sigmoid(in_r + h_r), sigmoid(in_z + h_z), widen(state)
    new = apply("tanh", in_n + reset * h_n)
    return new + keep * (state - new), cat([reset, keep, new, state, h_n], 1)


@lowers(aten._thnn_fused_gru_cell_backward)
def gru_cell_backward(site: Site, grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    (reset, keep, new, state, h_n), grad = _chunks(workspace, 5), widen(grad)
    new_grad = tanh_backward(grad * (1 - keep), new)
    shared = [sigmoid_backward(new_grad * h_n, reset), sigmoid_backward(grad * (state - new), keep)]
    gates = [cat([*shared, last], 1) for last in (new_grad, new_grad * reset)]
    return *gates, grad * keep, *(_bias_gradient(side, has_bias) for side in gates)
