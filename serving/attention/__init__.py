"""Attention tokens, biases and the sidecar, in the replica. `feedback` is an actor of its own."""
