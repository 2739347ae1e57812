"""Attention tokens and biases: a request's options, the response's entries, and the sidecar.

It runs in the replica, except for `feedback`, which is a Serve actor of its own.
"""
