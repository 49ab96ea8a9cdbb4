apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "exporter.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "exporter.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "exporter.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      # To see the other pods' threads.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson (.Values.affinity | default dict) }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      containers:
        - name: exporter
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [check, --all, "--listen={{ .Values.address }}:{{ .Values.port }}"]
          ports:
            - { name: metrics, containerPort: {{ .Values.port }} }
          # A request for /metrics would take a sample.
          readinessProbe:
            tcpSocket: { port: metrics }
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            runAsGroup: 65534
            {{- if .Values.inspectMemory }}
            # Kubernetes gives an added capability to root alone.
            runAsUser: 0
            capabilities: { drop: [ALL], add: [SYS_PTRACE] }
            {{- else }}
            runAsUser: 65534
            runAsNonRoot: true
            capabilities: { drop: [ALL] }
            {{- end }}
          volumeMounts:
            - { name: cgroups, mountPath: /host/cgroup, readOnly: true }
            - { name: container-names, mountPath: /var/log/containers, readOnly: true }
      volumes:
        # Each server's cpuset and quota.
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        # Links that are named after the containers. The logs that they point to are not mounted.
        - name: container-names
          hostPath: { path: /var/log/containers, type: Directory }
