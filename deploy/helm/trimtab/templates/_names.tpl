{{/* The prefix of every resource's name. A component's suffix keeps it within the 63 characters of a label. */}}
{{- define "trimtab.name" -}}
{{- ternary .Release.Name (printf "%s-trimtab" .Release.Name) (contains "trimtab" .Release.Name) | trunc 56 | trimSuffix "-" -}}
{{- end }}

{{- define "trimtab.jobName" -}}
{{- .Values.monitoring.jobName | default (printf "%s/%s" .Release.Namespace (include "trimtab.name" .)) -}}
{{- end }}

{{/* This and the following templates take a dict with `root` and `component`. */}}
{{- define "trimtab.componentName" -}}
{{ include "trimtab.name" .root }}-{{ .component }}
{{- end }}

{{- define "trimtab.selectorLabels" -}}
app.kubernetes.io/name: trimtab
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{/* The dict may also have `labels`. */}}
{{- define "trimtab.metadata" -}}
name: {{ include "trimtab.componentName" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "trimtab.selectorLabels" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
