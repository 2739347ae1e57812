"""Judges text without answering it, for models that run elsewhere. It runs in a replica."""
