"""The signals that need no profile. Each module has `SIGNALS` and `measure(windows)`.

They run in an analyzer, on a batch of windows.
"""
