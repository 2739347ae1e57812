"""In vLLM's worker process: taps Q and K, keeps the shadow cache, and ships rows to the replica."""
