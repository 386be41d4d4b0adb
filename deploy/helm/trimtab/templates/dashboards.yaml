{{- $dashboards := .Values.monitoring.dashboards }}
{{- if $dashboards.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "trimtab.metadata" (dict "root" . "component" "dashboards" "labels" $dashboards.labels) | nindent 2 }}
  {{- with $dashboards.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* Grafana's sidecar writes the files of all ConfigMaps to one directory, so the names have a prefix. */}}
  {{- range $path, $content := .Files.Glob "files/dashboards/*.json" }}
  trimtab-{{ base $path }}: {{ toString $content | fromJson | toRawJson | quote }}
  {{- else }}
  {{- fail "files/dashboards must be a symbolic link to the repository's dashboards" }}
  {{- end }}
{{- end }}
