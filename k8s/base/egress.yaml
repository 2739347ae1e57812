# What Ray's pods may connect to. Policies add up, so open anything else in one of your own.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headwatch-egress
spec:
  podSelector: &ray
    matchLabels: {app.kubernetes.io/part-of: headwatch}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: *ray}]
    # DNS. A node's cache is no pod, and its address differs from one cluster to the next.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:  # a sidecar, an object store or a mirror that you run in the cluster
        - namespaceSelector: {}
          podSelector:
            matchLabels: {headwatch-egress: allowed}
    - to:  # HTTPS to public addresses, for models, object stores and the allowed media domains
        - ipBlock:
            cidr: 0.0.0.0/0
            except:
              - 0.0.0.0/8
              - 10.0.0.0/8
              - 100.64.0.0/10
              - 127.0.0.0/8
              - 168.63.129.16/32  # Azure's host
              - 169.254.0.0/16  # link-local, with the clouds' metadata services
              - 172.16.0.0/12
              - 192.0.0.0/24
              - 192.168.0.0/16
              - 198.18.0.0/15
              - 224.0.0.0/3
        - ipBlock: {cidr: "2000::/3"}
      ports: [{port: 443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headwatch-autoscaler
spec:
  podSelector:  # which runs no model, and so fetches nothing for a caller
    matchLabels: {app.kubernetes.io/part-of: headwatch, app.kubernetes.io/component: head}
  policyTypes: [Egress]
  egress:
    # The API server. No selector names it, and under Cilium no ipBlock does either.
    - ports: [{port: 443}, {port: 6443}, {port: 8443}]
