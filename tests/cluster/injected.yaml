# What a user runs already: llama-server by its image's ENTRYPOINT, Guaranteed, with no runtime class.
apiVersion: v1
kind: Namespace
metadata:
  name: injected
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: llama, namespace: injected }
spec:
  selector: { matchLabels: { app: llama } }
  template:
    metadata: { labels: { app: llama } }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: llama-server:lab
          # The flags after the host spare the emulated CPUs some work.
          args: [-m, $(MODEL), --host, 0.0.0.0, -c, "64", -np, "1", --no-warmup, --no-jinja, --fit, "off"]
          env:
            - { name: MODEL, value: /models/random.gguf }
            - { name: LLAMA_ARG_THREADS_HTTP, value: "1" }
            - { name: OMP_WAIT_POLICY, value: passive }
          resources:
            limits: { cpu: "8", memory: 512Mi } # only node 1 has so many to give
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
