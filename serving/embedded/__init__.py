"""The Ray that a command starts for itself when it is given no cluster.

The command's process starts and ends it. `signals` and `ports` also run in each of Ray's workers.
"""
