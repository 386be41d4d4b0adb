# docs/kubernetes.md describes these values.

# The text of trimtab.toml: --set-file config=trimtab.toml. The chart replaces its [metrics].
config: |
  [kafka]
  bootstrap_servers = "kafka:9092"

# The text of small reference files, by file name: --set-file 'references.eta\.csv=eta.csv'.
references: {}

image:
  repository: trimtab
  tag: ""  # The default is the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

listenAddress: 0.0.0.0  # Use "::" in an IPv6 cluster.

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}

worker:
  replicas: 2
  port: 9464  # The metrics and the probes.
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
  # The Job that applies the configuration uses the following values too.
  secretEnv: {}  # KAFKA_PASSWORD: {name: SECRET, key: KEY}
  env: {}
  serviceAccountName: ""
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

configJob:
  timeoutSeconds: 270  # Keep it below Helm's --timeout, so that the Job cannot publish after Helm has reported a failure.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  # For large references. The volumes and the mounts are added to the worker's.
  volumes: []
  volumeMounts: []
  initContainers: []

serve:
  enabled: false
  replicas: 2
  port: 8080
  noAuth: false  # Otherwise secretEnv must have TRIMTAB_SERVE_TOKEN.
  security: {}  # The guard's own [kafka.security].
  extraArgs: []
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  secretEnv: {}
  env: {}
  serviceAccountName: ""
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

monitoring:
  jobName: ""  # The workers' `job` label in Prometheus. The default is NAMESPACE/NAME.
  labels: {}  # For the ServiceMonitors and the PrometheusRule, so that your Prometheus selects them.
  serviceMonitor:
    enabled: false
    interval: 30s
  rules:
    enabled: false
    models: auto  # Whether to include the rules for model alerts. With auto, unless config has a destination in [notify].
    grafanaUrl: http://localhost:3000
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
    annotations: {}
