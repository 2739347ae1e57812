"""LSH attention: reads a sample of the keys, found by hashing, and weighs it without bias.

It runs in a user's own program, with transformers. The server does not use it.
"""
