"""Counts the operations on the card, of which each is about one launch of a kernel."""

import collections

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view")


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.flops = collections.Counter(), 0

    def __torch_dispatch__(self, op, _, arguments=(), named=None):
        out, name = op(*arguments, **named or {}), op.__name__.split(".")[0]
        given, made = ([each for each in tree_leaves(tree) if torch.is_tensor(each)] for tree in (arguments, out))
        if any(each.is_cuda for each in given + made) and not op.is_view and not name.startswith(_NO_KERNEL):
            # An operation on lists is one kernel only where their tensors are laid out alike.
            apart = name.startswith("_foreach") and not all(each.is_contiguous() for each in given)
            self.operations[name] += len(arguments[0]) if apart else 1
            if name in ("mm", "addmm", "addmm_", "bmm"):
                self.flops += 2 * made[0].numel() * given[-1].shape[-2]
            elif name == "gemm_4bit":
                self.flops += 2 * made[0].numel() * given[0].shape[-1]
        return out
