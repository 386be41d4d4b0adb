{{/* The text of `config` without a byte order mark, which trimtab accepts and YAML does not. */}}
{{- define "trimtab.configText" -}}
{{- $text := trimPrefix "\ufeff" .Values.config }}
{{- with (fromToml $text).Error }}
{{- fail (printf "config is not valid TOML: %s" .) }}
{{- end }}
{{- $text }}
{{- end }}

{{/*
Fail unless the pods of `component` can have each variable and each file that `tables` names. `config apply` does not
check this, and would publish a version with which no worker can start.
*/}}
{{- define "trimtab.validateCredentials" -}}
{{- $secretEnv := (get .root.Values .component).secretEnv }}
{{- range $tableName, $table := .tables }}
{{- range $key, $value := $table }}
{{- /* The message omits the value, which may be the secret itself. */}}
{{- if and (hasSuffix "_env" $key) (not (hasKey $secretEnv (toString $value))) }}
{{- fail (printf "%s.%s must name a variable of %s.secretEnv, which has %v" $tableName $key $.component (keys $secretEnv | sortAlpha)) }}
{{- end }}
{{- if and (hasSuffix "_file" $key) (not (isAbs (toString $value))) }}
{{- fail (printf "%s.%s must be an absolute path, such as one in %s.volumeMounts, got %v" $tableName $key $.component $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
