"""CPython's call stacks, and the files of other libraries that show up in them."""

import sys

# `caller(0)` is the frame that makes this call.
caller = sys._getframe
frames_by_thread = sys._current_frames

# The rest recognises other libraries' frames, by a part of "path:function".
IMPORT_FRAMES = ("<frozen importlib",)
COLLECTIVE_FRAMES = ("torch/distributed/", "/horovod/torch/", "/horovod/common/", "deepspeed/comm/")
# Work that may rightly take long, by the words that a hang report uses for it.
LONG_TASK_FRAMES = {
    "compiling": (
        "_dynamo/convert_frame.py",
        "_inductor/compile_fx.py",
        "_inductor/codecache.py",
        "_inductor/async_compile.py",
        "triton/compiler/",
        "triton_heuristics.py:autotune",
        "cpp_extension.py",
        "torch_xla/torch_xla.py:sync",
        "torch/__init__.py:compile",
    ),
    "importing a module": IMPORT_FRAMES,
    "saving": ("torch/serialization.py", "safetensors/", ":save_pretrained", ":on_save_checkpoint", ":state_dict"),
    "in a debugger": ("/bdb.py", "/pydevd"),
}
# The decorator that torch puts around each collective, to log its failures.
COLLECTIVE_DECORATOR = "wrapper"
