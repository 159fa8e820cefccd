"""Every use of a private API of torch or of another library. Each has a contract test in tests/test_compat.

Nothing here imports from Abreast but its errors. A function that patches an object is given the caller's `patch` or
`wrap`, so that the caller can undo it.
"""

from collections.abc import Callable
from typing import Any

# `patch(owner, name, value)` sets an attribute.
Patch = Callable[[object, str, object], None]
# `wrap(owner, name, around)` makes the method call `around(method, *args, **kwargs)`.
Wrap = Callable[[object, str, Callable[..., Any]], None]
