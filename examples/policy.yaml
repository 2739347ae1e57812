# Check this file with `headwatch check examples/policy.yaml`; docs/policy.md has the format.
version: 1
mode: monitor  # docs/enforcing.md has the steps to `enforce`
timeout_seconds: 10
untrusted_roles: [user, tool]
rules:
  # Needs a profile, which the default model has.
  - name: injection
    signal: injection.score
    false_positive_rate: 0.01
    action: block
  - name: loop
    signal: repetition.score
    above: 0.9
    for_windows: 2
    action: block
  - name: stuck
    signal: tools.repeats
    above: 4
    action: flag
  # One direction dominates the scores of head 0. This threshold only shows the form.
  - name: sharp
    signal: svd.ratio
    head: 0
    above: 40
    action: flag
