apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headwatch
resources: [namespace.yaml, rayservice.yaml, network.yaml, egress.yaml, budgets.yaml]
images:
  - {name: headwatch, newName: headwatch, newTag: 0.1.0}
configMapGenerator:
  - {name: headwatch-policy, files: [policy.yaml]}
  - name: headwatch-environment
    envs: [environment.env]
    # Equal X-Session-Id headers reach one replica, and HAProxy notices a client that leaves.
    literals:  # That file cannot hold a value of several lines.
      - |-
        RAY_SERVE_HAPROXY_BALANCE_ALGORITHM=hash req.fhdr(x-session-id),word(1,\r)
        hash-type consistent
        no option splice-request
generatorOptions:
  disableNameSuffixHash: true  # an edit of the policy must reach the pods that are running
