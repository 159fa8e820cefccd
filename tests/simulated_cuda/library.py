"""The compiled part, from `native/library.cpp`."""

import os
from ctypes import CDLL, POINTER, Structure, c_int64, c_size_t, c_void_p

from simulated_cuda import LIBRARY


class Usage(Structure):
    _fields_ = (("current", c_int64), ("peak", c_int64))


native = CDLL(os.environ[LIBRARY])
native.simulated_sleep.argtypes = (c_int64,)
native.simulated_pin.argtypes = native.simulated_resize_storage.argtypes = c_void_p, c_size_t
native.simulated_unpin.argtypes = native.simulated_set_default_generator.argtypes = (c_void_p,)
native.simulated_usage.restype = POINTER(Usage)
