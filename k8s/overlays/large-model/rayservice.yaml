# docs/deploying.md works out these sizes.
- op: replace
  path: /spec/serveConfigV2
  value: |
    applications:
      - name: headwatch
        import_path: serving.app:build
        args:
          model: meta-llama/Llama-3.3-70B-Instruct
          tensor_parallel_size: 4
          node_groups: true
          replica_gpus: 0.9
          analyzer_gpus: 0.1
          drain_seconds: 300
          shadow_bytes: 40GiB
          queue_bytes: 4GiB
- {op: remove, path: /spec/rayClusterConfig/workerGroupSpecs/1}
- {op: add, path: /spec/rayClusterConfig/workerGroupSpecs/0/resources/headwatch_analyzer, value: "1"}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 2}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4", ephemeral-storage: 170Gi}
    limits: {cpu: "24", memory: 128Gi, nvidia.com/gpu: "4"}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
  value: {name: models, emptyDir: {sizeLimit: 160Gi}}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/3
  value: {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
