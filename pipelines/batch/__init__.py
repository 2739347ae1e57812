"""Analyzes and judges a recording again, with another policy or profile.

`headwatch analyze` runs it on Ray Data's actors, and writes the tables in its own process.
"""
