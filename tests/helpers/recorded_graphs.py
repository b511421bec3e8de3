"""A fake of CUDA graphs for the CPU.

Like a graph, it runs no Python when replayed, works on the tensors that it first saw, changes
nothing while it records, and cannot read a value back.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.originals, self.n_replays = [], {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("the step reads a value back")
        # Every input, since BatchNorm updates its statistics without declaring it.
        for tensor in list_tensors(args, kwargs):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.originals:
                self.originals[storage.data_ptr()] = storage, storage.clone()
        result = operation(*args, **kwargs)
        if operation.namespace == "aten" and not operation.is_view:
            self.operations.append((operation, args, kwargs, result))
        return result

    def restore_inputs(self):
        for storage, original in self.originals.values():
            storage.copy_(original)

    @torch.no_grad()
    def replay(self):
        self.n_replays += 1
        for operation, args, kwargs, recorded in self.operations:
            for output, value in zip(
                list_tensors(recorded), list_tensors(operation(*args, **kwargs))
            ):
                if output.data_ptr() != value.data_ptr():
                    output.copy_(value)


class RecordedGraphs:
    tapes = []
    use_side_stream = staticmethod(nullcontext)

    def __init__(self, device):
        pass

    @staticmethod
    def is_available(device):
        return True

    def capture_graph(self, function):
        tape = Tape()
        try:
            with tape:
                outputs = function()
        finally:
            tape.restore_inputs()
        self.tapes.append(tape)
        return tape, outputs
