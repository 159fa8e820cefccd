"""CPython's call stacks."""

import sys

# `caller(0)` is the frame that makes this call.
caller = sys._getframe
frames_by_thread = sys._current_frames
