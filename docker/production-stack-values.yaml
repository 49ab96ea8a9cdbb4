# Values for vLLM's production-stack chart: two CPU replicas behind numalaunch. The chart fixes the container's command,
# so a hook on PYTHONPATH hands vLLM's start to the launcher. See docs/kubernetes.md.
servingEngineSpec:
  runtimeClassName: "" # no GPU runtime
  modelSpec:
    - name: smollm
      repository: vllm/vllm-openai-cpu
      tag: v0.30.0
      modelURL: HuggingFaceTB/SmolLM2-135M-Instruct
      replicaCount: 2
      requestGPU: 0
      # The chart mounts a large /dev/shm only where this is set.
      vllmConfig: { tensorParallelSize: 1 }
      # Without limits that equal the requests, the pod gets no CPUs of its own.
      requestCPU: 8
      limitCPU: 8
      requestMemory: 16Gi
      limitMemory: 16Gi

      # To add numalaunch to a model that you have, copy from here on.
      initContainer:
        name: numalaunch
        image: numalaunch-installer:0.3.0 # as you pushed it
        resources:
          requests: { cpu: 100m, memory: 32Mi }
          limits: { cpu: 100m, memory: 32Mi }
        extraVolumeMounts:
          - { name: numalaunch, mountPath: /numalaunch }
      extraVolumes:
        - { name: numalaunch, emptyDir: {} }
      extraVolumeMounts:
        - { name: numalaunch, mountPath: /numalaunch }
      env:
        - { name: PYTHONPATH, value: /numalaunch/numalaunch.pyz/numalaunch/launch/hook }
        - { name: VLLM_CPU_KVCACHE_SPACE, value: "4" } # vLLM's own
