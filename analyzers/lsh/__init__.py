"""LSH attention, which reads a sample of the keys. It runs in a user's program, not in a server."""
