"""Fits the detectors to a model on labelled rows, and scores them.

It runs in the process of `headwatch calibrate` or `headwatch eval`.
"""
