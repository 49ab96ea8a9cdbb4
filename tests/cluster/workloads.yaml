# What a user runs already, in the shared pool. The tests send all of it through the Kustomize component.
apiVersion: v1
kind: Namespace
metadata:
  name: restricted
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
# It starts by its image's ENTRYPOINT, and asks to be pinned although its CPUs are shared.
apiVersion: apps/v1
kind: Deployment
metadata: { name: plain, namespace: restricted }
spec:
  selector: { matchLabels: { app: plain } }
  template:
    metadata: { labels: { app: plain } }
    spec:
      automountServiceAccountToken: false
      containers:
        - name: server
          image: vllm/vllm-openai-cpu:v0.30.0
          args: [MODEL]
          env:
            - { name: NUMALAUNCH_PIN, value: always }
            - { name: NUMALAUNCH_WATCH, value: repin }
          readinessProbe: { tcpSocket: { port: 8000 }, timeoutSeconds: 60 }
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            capabilities: { drop: [ALL] }
---
# Its limit equals the whole pool, and a shell starts it.
apiVersion: apps/v1
kind: Deployment
metadata: { name: burstable }
spec:
  selector: { matchLabels: { app: burstable } }
  template:
    metadata: { labels: { app: burstable } }
    spec:
      automountServiceAccountToken: false
      containers:
        - name: server
          image: vllm/vllm-openai-cpu:v0.30.0
          command: [/bin/sh, -c, exec vllm serve MODEL]
          resources: { requests: { cpu: "1" }, limits: { cpu: "16" } }
          readinessProbe: { tcpSocket: { port: 8000 }, timeoutSeconds: 60 }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: stacked, labels: { numalaunch: "off" } }
spec:
  selector: { matchLabels: { app: stacked } }
  template:
    metadata: { labels: { app: stacked } }
    spec:
      automountServiceAccountToken: false
      containers:
        - name: unwrapped
          image: vllm/vllm-openai-cpu:v0.30.0
          args: [MODEL]
          env: [{ name: VLLM_CPU_OMP_THREADS_BIND, value: "15,15,15,15" }]
          readinessProbe: { tcpSocket: { port: 8000 }, timeoutSeconds: 60 }
