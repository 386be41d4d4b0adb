{{- /* A worker gets no shared table. It follows the group's configuration, so a change of that replaces no pod. */}}
{{- $config := include "trimtab.configText" . | fromToml }}
{{- $kafka := $config.kafka | default dict }}
{{- if not $kafka.bootstrap_servers }}
{{- fail "config must set kafka.bootstrap_servers, because the default is the pod's own address" }}
{{- end }}
{{- $credentials := dict "kafka.security" $kafka.security "registry" $config.registry "notify" $config.notify }}
{{- include "trimtab.validateCredentials" (dict "root" . "component" "worker" "tables" $credentials) }}
{{- $tables := dict "kafka" $kafka "metrics" (dict "host" .Values.listenAddress "port" (int .Values.worker.port)) }}
{{- include "trimtab.workload" (dict "root" . "component" "worker" "tables" $tables "args" (list "run") "shutdownSeconds" 40) }}
