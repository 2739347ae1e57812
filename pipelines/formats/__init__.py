"""The data that processes exchange or store: snapshots, findings, profiles and attention tokens.

Every kind of process uses it.
"""
