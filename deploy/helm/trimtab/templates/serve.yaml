{{- if .Values.serve.enabled }}
{{- $serve := .Values.serve }}
{{- $groupKafka := (include "trimtab.configText" . | fromToml).kafka | default dict }}
{{- $kafka := pick $groupKafka "bootstrap_servers" "prefix" }}
{{- if $serve.security }}
{{- $_ := set $kafka "security" $serve.security }}
{{- else if hasKey $groupKafka "security" }}
{{- fail "serve.security is required, because config has [kafka.security]. A guard must not have the workers' login, which can write the configuration" }}
{{- end }}
{{- include "trimtab.validateCredentials" (dict "root" . "component" "serve" "tables" (dict "serve.security" $serve.security)) }}
{{- if eq $serve.noAuth (hasKey $serve.secretEnv "TRIMTAB_SERVE_TOKEN") }}
{{- fail "serve needs either serve.secretEnv.TRIMTAB_SERVE_TOKEN or serve.noAuth, and not both" }}
{{- end }}
{{- $args := list "serve" "--host" .Values.listenAddress "--port" (toString $serve.port) "--cache-dir" "/tmp/policies" }}
{{- $args = concat $args (ternary (list "--no-auth") list $serve.noAuth) $serve.extraArgs }}
{{- include "trimtab.workload" (dict "root" . "component" "serve" "tables" (dict "kafka" $kafka) "args" $args "shutdownSeconds" 25 "drainSeconds" 5) }}
{{- end }}
