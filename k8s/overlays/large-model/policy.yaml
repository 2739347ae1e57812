# Injections are not looked for: that rule of base/policy.yaml needs a profile for this model.
version: 1
mode: monitor
rules:
  - {name: loop, signal: repetition.score, above: 0.9, for_windows: 2, action: block}
