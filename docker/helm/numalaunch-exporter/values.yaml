image:
  # Your build of docker/Dockerfile.exporter, as you pushed it.
  repository: numalaunch-exporter
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# On an IPv6 cluster: "[::]"
address: 0.0.0.0
port: 9477

# Run as root with SYS_PTRACE, to read other pods' pages and launch records. That adds the findings remote-pages,
# cpuset-changed and outside-plan. Beside the node's PID namespace it is as much as root on the node.
inspectMemory: false

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
podMonitor:
  enabled: false
  interval: 60s
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap that Grafana's dashboard sidecar loads.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Lets nothing out of the pods, and only scrapes of the metrics port in.
networkPolicy:
  enabled: false
  # Who may scrape, as a NetworkPolicy's peers. Empty means the pods of the release's namespace.
  from: []

# With no CPU limit the pod is Burstable, so it runs in the shared pool and takes no CPU from a server.
resources:
  requests: { cpu: 50m, memory: 64Mi }
  limits: { memory: 256Mi }

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# Inference nodes are often tainted.
tolerations:
  - operator: Exists
priorityClassName: ""
podAnnotations: {}
podLabels: {}
