- op: replace
  path: /spec/serveConfigV2
  value: |
    applications:
      - name: headwatch
        import_path: serving.app:build
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          node_groups: true
          replica_gpus: 0.9
          analyzer_gpus: 0.1
          drain_seconds: 300
          shadow_bytes: 24GiB  # of the pod's 64
- {op: remove, path: /spec/rayClusterConfig/workerGroupSpecs/1}
- {op: add, path: /spec/rayClusterConfig/workerGroupSpecs/0/resources/headwatch_analyzer, value: "1"}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 2}
