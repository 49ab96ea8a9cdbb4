# A pod with `runtimeClassName: numalaunch` is placed by its real entrypoint. docs/runtime.md sets up the nodes.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: numalaunch
handler: numalaunch
# Where only some nodes have the handler, label them and add:
# scheduling:
#   nodeSelector: { numalaunch: runtime }
