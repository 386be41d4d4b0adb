# Values that enable every feature of the chart.
config: |
  [kafka]
  bootstrap_servers = ["kafka-1:9093", "kafka-2:9093"]
  prefix = "monitoring"
  partitions = 12
  session_timeout = 7.5
  start = 2026-03-09T08:00:00Z

  [kafka.security]
  ca_file = "/etc/kafka/ca.crt"
  check_hostname = false
  sasl = "scram-sha-512"
  username = "trimtab"
  password_env = "KAFKA_PASSWORD"

  [notify]
  slack_url_env = "SLACK_URL"

  [models.eta]
  reference = "eta.csv"
references:
  eta.csv: "prediction,label\n1.5,2\n"
image: {repository: example.invalid/trimtab, tag: "1.2.3", pullPolicy: Always}
imagePullSecrets: [{name: registry}]
worker:
  replicas: 3
  secretEnv:
    KAFKA_PASSWORD: {name: trimtab, key: kafka-password}
    SLACK_URL: {name: trimtab, key: slack-url}
  env: {TZ: UTC}
  serviceAccountName: trimtab
  volumes: &volumes [{name: kafka-ca, secret: {secretName: kafka-ca}}]
  volumeMounts: &mounts [{name: kafka-ca, mountPath: /etc/kafka, readOnly: true}]
  podLabels: {team: platform}
  podAnnotations: {example.invalid/owner: platform}
  nodeSelector: {pool: general}
  tolerations: [{key: dedicated, operator: Exists}]
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 1, preference: {matchExpressions: [{key: spot, operator: DoesNotExist}]}}
  priorityClassName: monitoring
configJob:
  volumes: [{name: references, emptyDir: {}}]
  volumeMounts: [{name: references, mountPath: /references, readOnly: true}]
  initContainers:
    - name: download
      image: example.invalid/download:1
      volumeMounts: [{name: references, mountPath: /references}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
serve:
  enabled: true
  security: {ca_file: /etc/kafka/ca.crt, sasl: scram-sha-512, username: guard, password_env: KAFKA_PASSWORD}
  secretEnv:
    KAFKA_PASSWORD: {name: trimtab-serve, key: kafka-password}
    TRIMTAB_SERVE_TOKEN: {name: trimtab-serve, key: token}
  extraArgs: [--model, eta]
  volumes: *volumes
  volumeMounts: *mounts
monitoring:
  labels: {release: prometheus}
  serviceMonitor: {enabled: true}
  rules: {enabled: true, models: true, grafanaUrl: "https://grafana.example.invalid/"}
  dashboards: {enabled: true, annotations: {grafana_folder: trimtab}}
