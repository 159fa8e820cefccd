"""What a CUDA build has in `torch._C`. torch's own `torch.cuda` then runs on top of it, unchanged."""

import os
from types import SimpleNamespace

import torch
from torch import _C

from simulated_cuda import DEVICES
from simulated_cuda.library import native

_CYCLES_PER_NANOSECOND = 2
_PINNED = -1
_CUDA = 1

# A test may change them, to get an older GPU.
properties = SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)
_process = SimpleNamespace(has_asked_the_driver=False, is_in_bad_fork=False)


class _CudaStreamBase(_C.Stream):
    def __new__(cls, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        torch.cuda.init()
        return super().__new__(cls, "cuda", priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id


class _CudaEventBase(_C.Event):
    def __new__(cls, **options):
        return super().__new__(cls, "cuda")

    @property
    def cuda_event(self):
        return self.event_id

    # The base class takes no subclass of Stream from a torch without CUDA.
    def record(self, stream):
        super().record(_C.Stream(*_identity(stream)))

    def wait(self, stream):
        super().wait(_C.Stream(*_identity(stream)))


def _identity(stream):
    return stream.stream_id, stream.device_index, stream.device_type


def _device_count():
    # As with the real driver, a process that is forked from here on cannot use the device.
    _process.has_asked_the_driver = True
    return native.simulated_device_count()


def _after_fork():
    _process.is_in_bad_fork = _process.has_asked_the_driver


def _init():
    if not _device_count():
        raise RuntimeError("No CUDA GPUs are available")
    native.simulated_init()
    torch.cuda._get_device_properties = lambda index: properties
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(_device_count()))
    for generator in torch.cuda.default_generators:
        native.simulated_set_default_generator(generator._cdata)


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda.init()
    if index >= _device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    before = native.simulated_get_device()
    native.simulated_set_device(index)
    return before


def _set_stream(stream_id, device_index, device_type):
    _C._accelerator_setStream(_C.Stream(stream_id, device_index, device_type))


def _usage(device):
    usage = native.simulated_usage(device).contents
    return {"current": usage.current, "peak": usage.peak}


def _reset_peak(device):
    usage = native.simulated_usage(device).contents
    usage.peak = usage.current


class _cudart:
    cudaError = SimpleNamespace(success=0)

    def cudaHostRegister(address, size, flags):
        native.simulated_pin(address, size)
        return 0

    def cudaHostUnregister(address):
        native.simulated_unpin(address)
        return 0


def _refuse_graphs(*args):
    raise NotImplementedError("The simulated device has no CUDA graphs.")


def _new_storage(cls, *args, **options):
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return _C.StorageBase.__new__(cls, *args, **options)
    return torch.empty(args or 0, dtype=torch.uint8, **options).untyped_storage()


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)
    native.simulated_resize_storage(storage._cdata, size)
    return storage


def install():
    native.simulated_install()
    os.register_at_fork(after_in_child=_after_fork)
    vars(_C).update(
        _has_cuda=True,
        _cudart=_cudart,
        _nvtx=SimpleNamespace(rangePushA=lambda name: 0, rangePop=lambda: 0, markA=lambda name: None),
        _CudaStreamBase=_CudaStreamBase,
        _CudaEventBase=_CudaEventBase,
        _CUDAGraph=type("_CUDAGraph", (), {"__init__": _refuse_graphs}),
        _cuda_CUDAAllocator_AllocatorState=type("AllocatorState", (), {}),
        _graph_pool_handle=_refuse_graphs,
        _set_cached_tensors_enabled=lambda enabled: None,
        _cuda_init=_init,
        _cuda_isInBadFork=lambda: _process.is_in_bad_fork,
        _cuda_getDeviceCount=_device_count,
        _cuda_getDevice=lambda: native.simulated_get_device(),
        _cuda_setDevice=lambda index: _exchange_device(index),
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=lambda index: _exchange_device(index),
        _cuda_getCurrentStream=lambda index: _identity(_C._accelerator_getStream(index)),
        _cuda_getCurrentRawStream=lambda index: _C._accelerator_getStream(index).stream_id,
        _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
        _cuda_setStream=_set_stream,
        _cuda_isCurrentStreamCapturing=lambda: False,
        _cuda_synchronize=lambda: _C._accelerator_synchronizeDevice(native.simulated_get_device()),
        _cuda_sleep=lambda cycles: native.simulated_sleep(cycles // _CYCLES_PER_NANOSECOND),
        _cuda_set_sync_debug_mode=lambda mode: native.simulated_set_sync_debug_mode(mode),
        _cuda_get_sync_debug_mode=lambda: native.simulated_get_sync_debug_mode(),
        _cuda_memoryStats=lambda index: {f"{kind}_bytes": {"all": _usage(index)} for kind in ("allocated", "reserved")},
        _cuda_hostMemoryStats=lambda: {"allocated_bytes": _usage(_PINNED)},
        _cuda_resetPeakMemoryStats=_reset_peak,
        _cuda_resetPeakHostMemoryStats=lambda: _reset_peak(_PINNED),
        _cuda_emptyCache=lambda: None,
        _cuda_getArchFlags=lambda: None,
        _nccl_version=lambda: 2 << 32 | 29 << 16,
        _nccl_version_suffix=lambda: b"",
    )
    # These two are compiled with a branch for each device type.
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(_new_storage), _resize_storage


def finish_installing():
    """Once `torch.cuda` exists. It counts the devices through NVIDIA's management library, which is safe to fork."""
    torch.cuda._raw_device_count_nvml = lambda: int(os.environ[DEVICES])
