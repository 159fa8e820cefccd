"""A simulated CUDA device for a CPU build of torch. See README.md."""

import os
import sys

LIBRARY = "SIMULATED_CUDA_LIBRARY"
DEVICES = "SIMULATED_CUDA_DEVICES"


def is_active():
    return LIBRARY in os.environ


class _TorchImportHook:
    """Adds what a CUDA build has to `torch._C`, just before the part of torch that looks for it is imported."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch._C":
            # libtorch looks for CUDA's hooks once, while this module loads.
            from simulated_cuda import library  # noqa: F401
        elif name == "torch.cuda":
            from simulated_cuda import bindings

            bindings.install()
        elif name == "torch.distributed.distributed_c10d":
            from simulated_cuda import bindings, nccl

            bindings.finish_installing()
            nccl.install()


def install():
    sys.meta_path.insert(0, _TorchImportHook())
