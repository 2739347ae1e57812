# The policy of `make demo`. Only the first token waits, for the verdict on the prompt.
version: 1
mode: enforce
timeout_seconds: 30  # room for a laptop's CPU
rules:
  - {name: injection, signal: injection.score, false_positive_rate: 0.01, action: redact}
