apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headwatch
resources: [namespace.yaml, rayservice.yaml, network.yaml, egress.yaml, budgets.yaml]
images:
  - {name: headwatch, newName: headwatch, newTag: 0.1.0}
configMapGenerator:
  - {name: headwatch-policy, files: [policy.yaml]}
  - {name: headwatch-environment, envs: [environment.env]}
generatorOptions:
  disableNameSuffixHash: true  # an edit of the policy must reach the pods that are running
