# Helm 4 takes a post-renderer only as a plugin. This one runs the numalaunch on PATH. See docs/kubernetes.md.
apiVersion: v1
type: postrenderer/v1
name: numalaunch
version: 0.3.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: numalaunch
