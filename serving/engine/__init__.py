"""All contact with vLLM: `frontend` runs in the replica, `worker` and `cpu` in vLLM's worker."""
