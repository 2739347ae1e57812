apiVersion: batch/v1
kind: Job
metadata:
  name: headwatch-calibrate
spec:
  backoffLimit: 0  # a refusal would only repeat itself
  template:
    metadata:
      labels: {app.kubernetes.io/name: headwatch-calibrate}
    spec:
      restartPolicy: Never
      enableServiceLinks: false  # their variables would look like Headwatch's settings
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: calibrate
          image: headwatch
          command: [headwatch]
          args:  # The model, layers and heads must be those that the RayService will have.
            - calibrate
            - --model=HuggingFaceTB/SmolLM2-360M-Instruct
            - --out=/profiles
          env:
            - {name: HF_HOME, value: /models}
            - {name: VLLM_CACHE_ROOT, value: /models/vllm}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: headwatch-keys, key: HF_TOKEN, optional: true}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:  # The storage is for the captured rows, and fits an 8B model's.
            requests: {cpu: "6", memory: 64Gi, nvidia.com/gpu: "1", ephemeral-storage: 48Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: profiles, mountPath: /profiles}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: headwatch-models}}
        - {name: profiles, persistentVolumeClaim: {claimName: headwatch-profiles}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
