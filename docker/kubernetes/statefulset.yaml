# Two vLLM replicas on the unmodified image. The kubelet chooses each pod's CPUs; see docs/kubernetes.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: inference
spec:
  replicas: 2
  serviceName: inference-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: inference
  template:
    metadata:
      labels:
        app.kubernetes.io/name: inference
    spec:
      # The pause process is then PID 1, so a SIGTERM ends vLLM even before it has a handler.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: numalaunch
          image: numalaunch-installer:0.3.0 # your build of docker/Dockerfile.installer, as you pushed it
          # A pod is Guaranteed only if its init containers' requests equal their limits too.
          resources:
            requests: { cpu: 100m, memory: 32Mi }
            limits: { cpu: 100m, memory: 32Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: numalaunch, mountPath: /numalaunch }
      containers:
        - name: vllm
          image: vllm/vllm-openai-cpu:v0.30.0
          command: [python3, -I, /numalaunch/numalaunch.pyz, --, vllm, serve]
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --port=8000]
          env:
            - { name: VLLM_CPU_KVCACHE_SPACE, value: "4" }
          ports:
            - { name: http, containerPort: 8000 }
          # A whole number of CPUs, with requests equal to limits, is what earns a cpuset of its own.
          resources:
            requests: { cpu: "8", memory: 16Gi }
            limits: { cpu: "8", memory: 16Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [SYS_NICE]
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
          # This probe only reports. A resized cpuset shows as an Unhealthy event with the remedy, and the
          # threshold is never reached, so neither that nor a timeout on a busy pod restarts anything.
          livenessProbe:
            exec:
              command: [python3, -I, /numalaunch/numalaunch.pyz, check, --only=cpuset-changed, --interval=0.1]
            periodSeconds: 120
            timeoutSeconds: 60
            failureThreshold: 2147483647
          volumeMounts:
            - { name: numalaunch, mountPath: /numalaunch, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: numalaunch
          emptyDir: {}
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
