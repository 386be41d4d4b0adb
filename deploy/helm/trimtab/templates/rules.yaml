{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.rules.enabled }}
{{- if not (or $monitoring.serviceMonitor.enabled $monitoring.jobName) }}
{{- fail "monitoring.rules needs monitoring.serviceMonitor.enabled, or the job that scrapes the workers in monitoring.jobName" }}
{{- end }}
{{- $jobName := include "trimtab.jobName" . }}
{{- /* With a destination in [notify], the models' rules would notify a second time. */}}
{{- $notify := (include "trimtab.configText" . | fromToml).notify | default dict }}
{{- $hasModelRules := ternary (values $notify | compact | empty) $monitoring.rules.models (eq (toString $monitoring.rules.models) "auto") }}
{{- $groups := list }}
{{- range ternary (list "pipeline" "models") (list "pipeline") $hasModelRules }}
{{- $text := $.Files.Get (printf "files/prometheus/%s.rules.yml" .) | required "files/prometheus must be a symbolic link to deploy/prometheus" }}
{{- $groups = concat $groups ($text | replace "http://localhost:3000" (trimSuffix "/" $monitoring.rules.grafanaUrl) | fromYaml).groups }}
{{- end }}
{{- /* Each selector gets this release's job. Otherwise another release's workers would hide that none is ready here. */}}
{{- range $groups }}
{{- range .rules }}
{{- $query := regexReplaceAll `\b(trimtab_\w+)(?:\{([^}]*)\})?` .expr (printf "${1}{job=%q,${2}}" $jobName) }}
{{- $_ := set . "expr" (replace ",}" "}" $query) }}
{{- $_ = set . "labels" (merge (dict "job" $jobName) (.labels | default dict)) }}
{{- end }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "trimtab.metadata" (dict "root" . "component" "rules" "labels" $monitoring.labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
