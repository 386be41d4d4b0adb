{{/*
The ConfigMap, Deployment, Service and PodDisruptionBudget of a component that serves HTTP. The dict has:
  root, component     As for trimtab.metadata. The component is also the key of its values.
  tables              The content of connection.toml. With the default file name, `trimtab config apply` in the pod
                      would publish a configuration that has no models.
  args                The command, without --config.
  shutdownSeconds     The longest time from SIGTERM to the exit.
  drainSeconds        If set, SIGTERM is delayed by this time, while clients still connect to a terminating pod.
*/}}
{{- define "trimtab.workload" -}}
{{- $values := get .root.Values .component }}
{{- $configText := toToml .tables }}
{{- $selector := dict "matchLabels" (include "trimtab.selectorLabels" . | fromYaml) }}
{{- $container := include "trimtab.probes" . | fromYaml }}
{{- $_ := set $container "args" (concat .args (list "--config" "/etc/trimtab/connection.toml")) }}
{{- $_ = set $container "ports" (list (dict "name" "http" "containerPort" $values.port)) }}
{{- with .drainSeconds }}
{{- $_ = set $container "lifecycle" (dict "preStop" (dict "sleep" (dict "seconds" .))) }}
{{- end }}
{{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" $selector }}
{{- $spec := dict "terminationGracePeriodSeconds" (add .shutdownSeconds .drainSeconds 5) "topologySpreadConstraints" (list $spread) }}
{{- $annotations := dict "checksum/config" (sha256sum $configText) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "trimtab.metadata" . | nindent 2 }}
data:
  {{- dict "connection.toml" $configText | toYaml | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "trimtab.metadata" . | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    {{- toYaml $selector | nindent 4 }}
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    {{- $pod := dict "root" .root "component" .component "values" $values "container" $container "spec" $spec "annotations" $annotations }}
    {{- include "trimtab.podTemplate" $pod | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "trimtab.metadata" . | nindent 2 }}
spec:
  selector:
    {{- toYaml $selector.matchLabels | nindent 4 }}
  ports:
    - {name: http, port: {{ $values.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "trimtab.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # No worker is ready while Kafka is down, which must not block the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- toYaml $selector | nindent 4 }}
{{- end }}

{{/* The timeouts are long because the probes share an interpreter with CPU-bound work. */}}
{{- define "trimtab.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
{{- end }}
