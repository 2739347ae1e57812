"""Analyzes and judges a recording again, in Ray Data's actors, for `headwatch analyze`."""
