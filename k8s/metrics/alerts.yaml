apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: headwatch
spec:
  groups:
    - name: headwatch
      rules:
        - alert: HeadwatchUnchecked
          expr: |
            sum by (namespace) (rate(headwatch_unchecked_total{reason!="cancelled"}[5m]))
            / sum by (namespace) (rate(headwatch_sequences_total[5m])) > 0.01
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: Over 1% of the sequences are not checked.
            runbook: docs/alerts.md#headwatchunchecked
        - alert: HeadwatchBlockRate
          expr: |
            sum by (namespace) (rate(headwatch_sequences_total{status="checked", action="block"}[15m]))
            / sum by (namespace) (rate(headwatch_sequences_total{status="checked"}[15m])) > 0.05
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The rules block over 5% of the sequences, or would in enforce mode.
            runbook: docs/alerts.md#headwatchblockrate
        - alert: HeadwatchRedactRate
          expr: |
            sum by (namespace) (rate(headwatch_sequences_total{status="checked", action="redact"}[15m]))
            / sum by (namespace) (rate(headwatch_sequences_total{status="checked"}[15m])) > 0.25
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The rules cut text out of over 25% of the sequences, or would in enforce mode.
            runbook: docs/alerts.md#headwatchredactrate
        - alert: HeadwatchExtraPasses
          expr: |
            sum by (namespace) (rate(headwatch_extra_passes_total[15m]))
            / sum by (namespace) (rate(headwatch_sequences_total[15m])) > 0.2
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Cuts make the model begin over 20 sequences again for each 100 that it ends.
            runbook: docs/alerts.md#headwatchextrapasses
        - alert: HeadwatchVerdictLag
          expr: |
            histogram_quantile(0.99,
              sum by (namespace, le) (rate(headwatch_verdict_lag_seconds_bucket[5m]))) > 5
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Over 1% of the verdicts take more than 5 seconds.
            runbook: docs/alerts.md#headwatchverdictlag
        - alert: HeadwatchAnalyzersDown
          expr: min by (namespace) (headwatch_analyzers) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: A replica has no analyzer that answers.
            runbook: docs/alerts.md#headwatchanalyzersdown
        - alert: HeadwatchSignalDrift
          expr: |
            abs(
              sum by (namespace) (rate(headwatch_signal_fingerprint_entropy_sum[1h]))
              / sum by (namespace) (rate(headwatch_signal_fingerprint_entropy_count[1h]))
              - sum by (namespace) (rate(headwatch_signal_fingerprint_entropy_sum[1d] offset 2h))
              / sum by (namespace) (rate(headwatch_signal_fingerprint_entropy_count[1d] offset 2h))
            ) > 0.1
            and sum by (namespace) (increase(headwatch_signal_fingerprint_entropy_count[1h])) > 1000
          for: 30m
          labels: {severity: info}
          annotations:
            summary: Attention looks different from the day before.
            runbook: docs/alerts.md#headwatchsignaldrift
        - alert: HeadwatchStoreDown
          expr: min by (namespace) (headwatch_store_up) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A policy actor cannot write to the store, and its reports wait in memory.
            runbook: docs/alerts.md#headwatchstoredown
        - alert: HeadwatchReportsDropped
          expr: sum by (namespace) (increase(headwatch_store_dropped_total[15m])) > 0
          labels: {severity: critical}
          annotations:
            summary: Reports were lost before they reached the store.
            runbook: docs/alerts.md#headwatchreportsdropped
        - alert: HeadwatchDown
          expr: |
            absent(headwatch_live_sequences) or (
              count by (namespace) (headwatch_live_sequences offset 1h)
              unless count by (namespace) (headwatch_live_sequences)
            )
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: No replica reports metrics, so no other alert can fire.
            runbook: docs/alerts.md#headwatchdown
