apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: headwatch
spec:
  selector:  # the policy actor gathers the metrics of all pods
    matchLabels: {app.kubernetes.io/part-of: headwatch, app.kubernetes.io/component: head}
  podMetricsEndpoints:
    - port: headwatch
      path: /metrics
      interval: 15s
      scrapeTimeout: 10s
      authorization:  # without it, a scrape lacks the detectors' histograms
        type: Bearer
        credentials: {name: headwatch-keys, key: HEADWATCH_SCRAPE_TOKEN}
