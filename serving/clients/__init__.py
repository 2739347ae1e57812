"""Who is calling, and what is that caller's own: keys, quotas, stores. It runs in a replica."""
