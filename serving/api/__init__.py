"""HTTP in the replica: who may call, what is read of a request, and what a response gains."""
