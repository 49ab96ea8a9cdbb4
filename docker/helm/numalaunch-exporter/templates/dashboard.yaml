{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "exporter.metadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  numalaunch.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
