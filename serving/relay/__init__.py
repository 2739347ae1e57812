"""In the replica: takes rows to the analyzers, findings to the policy actor, and verdicts back."""
