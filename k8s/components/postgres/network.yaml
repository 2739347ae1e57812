---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headwatch-postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: headwatch-postgres}
  policyTypes: [Ingress, Egress]  # it connects to nothing
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: headwatch, app.kubernetes.io/component: head}
      ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headwatch-store
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: headwatch, app.kubernetes.io/component: head}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {app.kubernetes.io/name: headwatch-postgres}}}]
      ports: [{port: 5432}]
