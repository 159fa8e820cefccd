"""NCCL's process group: gloo underneath, with NCCL's refusals. Those of single tensors are in `native/kernels.h`."""

import os
import weakref
from datetime import timedelta

import torch
from torch._C import _distributed_c10d as c10d

# What this process has asked of NCCL, in order: "create", "split", "abort", "group_start" and "group_end".
calls = []
# Python forgets a back end's class once only C++ refers to it. A group's sockets close when the group goes.
_backends = weakref.WeakKeyDictionary()


class ProcessGroupNCCL(c10d.ProcessGroupGloo):
    class Options:
        split_from = None

    def __init__(self, store, rank, size, options):
        calls.append("create" if options.split_from is None else "split")
        _refuse_shared_gpu(store, rank, size)
        super().__init__(store, rank, size, timeout=options._timeout)

    def perform_nocolor_split(self, device):
        """A split is a collective of the whole parent group, so ranks outside the new one take part too."""
        calls.append("split")

    def _group_start(self):
        calls.append("group_start")

    def _group_end(self):
        calls.append("group_end")


def _refuse_shared_gpu(store, rank, size):
    gpu = torch.cuda._parse_visible_devices()[torch.cuda.current_device()]
    store.set(f"gpu/{rank}", f"{os.environ.get('NCCL_HOSTID')}/{gpu}")
    if len({store.get(f"gpu/{other}") for other in range(size)}) < size:
        raise torch.distributed.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")


def install():
    group = c10d.ProcessGroup
    register_backend, abort = group._register_backend, group.abort

    def register_and_keep(self, device, kind, backend):
        register_backend(self, device, kind, backend)
        if isinstance(backend, ProcessGroupNCCL):
            _backends[self] = backend

    def note_and_abort(self):
        if self in _backends:
            calls.append("abort")
        abort(self)

    group._register_backend, group.abort = register_and_keep, note_and_abort
    c10d.ProcessGroupNCCL, c10d._DEFAULT_PG_NCCL_TIMEOUT = ProcessGroupNCCL, timedelta(minutes=10)
