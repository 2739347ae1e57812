apiVersion: apps/v1
kind: Deployment
metadata:
  name: headwatch-collector
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: headwatch-collector}
  template:
    metadata:
      labels: {app.kubernetes.io/name: headwatch-collector}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: collector
          image: otel/opentelemetry-collector:0.135.0
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          args: [--config=/etc/collector/collector-config.yaml]
          readinessProbe: {httpGet: {path: /, port: 13133}}
          livenessProbe: {httpGet: {path: /, port: 13133}}
          resources:
            requests: {cpu: 200m, memory: 512Mi}
            limits: {cpu: "1", memory: 512Mi}
          volumeMounts: [{name: config, mountPath: /etc/collector}]
      volumes: [{name: config, configMap: {name: headwatch-collector}}]
---
apiVersion: v1
kind: Service
metadata:
  name: headwatch-collector
spec:
  selector: {app.kubernetes.io/name: headwatch-collector}
  ports: [{name: otlp, port: 4317}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headwatch-collector
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: headwatch-collector}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/part-of: headwatch}}}]
      ports: [{port: 4317}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headwatch-traces
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: headwatch}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {app.kubernetes.io/name: headwatch-collector}}}]
      ports: [{port: 4317}]
