# The patch's target replaces this kind and name.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: numalaunch
          image: numalaunch-installer:0.3.0
          # Requests equal to limits keep a Guaranteed pod Guaranteed.
          resources:
            requests: { cpu: 100m, memory: 32Mi }
            limits: { cpu: 100m, memory: 32Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65534
            seccompProfile: { type: RuntimeDefault }
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: numalaunch, mountPath: /numalaunch }
      volumes:
        - name: numalaunch
          emptyDir: {}
