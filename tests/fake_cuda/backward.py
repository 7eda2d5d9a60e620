"""Backpropagation in Python, since torch's engine would request a stream from the driver."""

from collections import defaultdict
from graphlib import TopologicalSorter

import torch


@torch.no_grad()
def run_backward(loss):
    pending = defaultdict(dict, {loss.grad_fn: {0: torch.ones_like(loss)}})
    for node in _sort_topologically(loss.grad_fn):
        gradients = pending.pop(node, None)
        if not gradients:
            continue
        if hasattr(node, "variable"):
            _accumulate_gradient(node.variable, gradients[0])
            continue
        call = node.apply if hasattr(node, "apply") else node  # a Function written in Python
        results = call(*(gradients.get(slot) for slot in range(len(node._input_metadata))))
        if not isinstance(results, tuple | list):
            results = [results]
        for (next_node, slot), result in zip(node.next_functions, results, strict=False):
            if next_node is not None and result is not None:
                metadata = next_node._input_metadata[slot]
                result = result.sum_to_size(tuple(metadata.shape)).to(metadata.dtype)
                previous = pending[next_node].get(slot)
                pending[next_node][slot] = result if previous is None else previous + result


def _sort_topologically(root):
    inputs, stack = {}, [root]
    while stack:
        node = stack.pop()
        if node not in inputs:
            inputs[node] = [
                next_node for next_node, _ in node.next_functions if next_node is not None
            ]
            stack += inputs[node]
    return reversed(list(TopologicalSorter(inputs).static_order()))


def _accumulate_gradient(parameter, gradient):
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)  # fused optimisers need the same strides
    parameter.grad += gradient
