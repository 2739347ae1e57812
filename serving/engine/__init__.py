"""All contact with vLLM, so that an upgrade of vLLM changes nothing outside this folder.

`frontend` runs in the replica, and `worker` and `cpu` in vLLM's worker process. The modules beside
them serve both.
"""
