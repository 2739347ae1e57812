"""Captures Q and K for notebooks and calibration, in one ordinary process with no server."""
