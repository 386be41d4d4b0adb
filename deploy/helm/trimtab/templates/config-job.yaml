{{- /*
The Job runs before any pod is created or replaced. After them, first workers would serve guards without
`exclude_features`, and a worker that cannot start with the current version would block the Job that replaces it.
*/}}
{{- $configText := include "trimtab.configText" . }}
{{- if omit (fromToml $configText) "kafka" "metrics" }}
{{- $context := dict "root" . "component" "config" }}
{{- $events := "pre-install,pre-upgrade,pre-rollback" }}
{{- $files := merge (dict "trimtab.toml" $configText) .Values.references }}
{{- /* A release is one Secret of at most 1 MiB, which holds each file twice, compressed and in Base64. */}}
{{- $byteCount := values $files | join "" | len }}
{{- if gt $byteCount 500000 }}
{{- fail (printf "config and references must have at most 500000 bytes, got %d. Mount larger references with configJob.volumes" $byteCount) }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "trimtab.metadata" $context | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $events }}
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  {{- range $name, $text := $files }}
  {{- /* Helm stores values as JSON, which replaces each byte that is not UTF-8. */}}
  {{- if ne $text (list $text | toJson | fromJsonArray | first) }}
  {{- fail (printf "%s must be UTF-8 text. Mount a Parquet or compressed reference with configJob.volumes" $name) }}
  {{- end }}
  {{ quote $name }}: {{ quote $text }}
  {{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "trimtab.metadata" $context | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $events }}
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 1
  activeDeadlineSeconds: {{ int .Values.configJob.timeoutSeconds }}
  ttlSecondsAfterFinished: 86400
  template:
    {{- $job := .Values.configJob }}
    {{- $values := omit .Values.worker "resources" }}
    {{- $_ := set $values "resources" $job.resources }}
    {{- $_ = set $values "volumes" (concat $values.volumes $job.volumes) }}
    {{- $_ = set $values "volumeMounts" (concat $values.volumeMounts $job.volumeMounts) }}
    {{- $container := dict "args" (list "config" "apply" "--config" "/etc/trimtab/trimtab.toml") }}
    {{- $spec := dict "restartPolicy" "Never" "initContainers" $job.initContainers }}
    {{- $pod := dict "root" . "component" "config" "values" $values "container" $container "spec" $spec "annotations" dict }}
    {{- include "trimtab.podTemplate" $pod | nindent 4 }}
{{- end }}
