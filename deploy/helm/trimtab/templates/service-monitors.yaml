{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
{{- $jobNames := dict "worker" (include "trimtab.jobName" .) }}
{{- if .Values.serve.enabled }}
{{- $_ := set $jobNames "serve" (printf "%s-serve" $jobNames.worker) }}
{{- end }}
{{- range $component, $jobName := $jobNames }}
{{- $context := dict "root" $ "component" $component "labels" $monitoring.labels }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "trimtab.metadata" $context | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "trimtab.selectorLabels" $context | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitoring.serviceMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $jobName }}}
      {{- with (get $.Values $component).secretEnv.TRIMTAB_SERVE_TOKEN }}
      authorization:
        type: Bearer
        credentials: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
