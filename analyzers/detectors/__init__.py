"""The signals that are fitted to one model, and so need a profile.

Calibration fits them, and an analyzer runs them.
"""
