"""Every use of a private API of torch or of another library. Each has a contract test in tests/test_compat."""
