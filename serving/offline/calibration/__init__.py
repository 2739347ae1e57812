"""Fits and scores the detectors on labelled rows, in the process of `calibrate` or `eval`."""
