"""Works out which tokens of a prompt are untrusted, and which characters they came from.

It runs wherever a prompt is rendered: in the replica, and in the offline engine.
"""
