# A 70B model and one analyzer in one pod, on four GPUs of 80 GB.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base, ../../traces, ../../metrics]
configMapGenerator:
  - {name: headwatch-policy, namespace: headwatch, behavior: replace, files: [policy.yaml]}
patches:
  - target: {kind: RayService}
    path: rayservice.yaml
  # With one pod of a kind, a budget would keep its node from ever being drained.
  - target: {kind: PodDisruptionBudget}
    patch: |
      {$patch: delete, apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: any}}
