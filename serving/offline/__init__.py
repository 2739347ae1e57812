"""Captures queries and keys without a server, for notebooks and for calibration.

The engine runs inside one ordinary process, with no Ray.
"""
