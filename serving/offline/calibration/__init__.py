"""Fits the detectors to a model on labelled rows, and scores them.

It runs in the process of `headwatch calibrate` or `headwatch eval`. A row here is one labelled
example (`rows`), which goes through the engine (`examples`) and then to `fit` or `evaluate`.
"""
