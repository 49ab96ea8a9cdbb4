{{- define "exporter.selector" -}}
app.kubernetes.io/name: numalaunch-exporter
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context and a dictionary of further labels. */}}
{{- define "exporter.metadata" -}}
{{- $root := first . -}}
name: {{ $root.Release.Name | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "exporter.selector" $root | fromYaml) (last . | default dict) | toYaml | nindent 2 }}
{{- end }}
