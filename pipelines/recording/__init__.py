"""The recording: one Arrow file for each sequence, with its rows and its report.

Replicas write it, and batch jobs and notebooks read it.
"""
