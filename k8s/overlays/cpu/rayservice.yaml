- op: replace
  path: /spec/serveConfigV2
  value: |
    applications:
      - name: headwatch
        import_path: serving.app:build
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          node_groups: true
          replica_gpus: 0
          analyzer_gpus: 0
          drain_seconds: 300
          dtype: float32
          max_model_len: 4096
          kv_cache_memory_bytes: 500000000
          queue_bytes: 512MiB
          analyzer_bytes: 1GiB
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: 500m, memory: 4Gi, ephemeral-storage: 10Gi}
    limits: {cpu: "2", memory: 6Gi}

- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 2}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams/object-store-memory
  value: "1000000000"
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "1", memory: 5Gi, ephemeral-storage: 2Gi}
    limits: {cpu: "2", memory: 8Gi}

- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/replicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/minReplicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/maxReplicas, value: 2}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/rayStartParams/object-store-memory
  value: "1000000000"
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
  value: {requests: {cpu: "1", memory: 2Gi}, limits: {cpu: "2", memory: 5Gi}}
