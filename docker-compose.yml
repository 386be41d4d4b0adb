# `docker compose up`, then open http://localhost:3000. See docs/dashboards.md.
name: trimtab

x-trimtab: &trimtab
  build: .
  restart: unless-stopped
  cap_drop: [ALL]
  volumes:
    - ./deploy/trimtab.toml:/etc/trimtab/trimtab.toml:ro
    - reference:/data

x-healthcheck-defaults: &healthcheck-defaults
  interval: 5s
  timeout: 10s
  retries: 12
  start_period: 60s

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INNER://:9094,CONTROLLER://:9095
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INNER://kafka:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INNER:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INNER
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9095
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      # The demo runs until it is stopped, so retention must be short to bound disk use.
      KAFKA_LOG_RETENTION_HOURS: 2
      KAFKA_LOG_ROLL_HOURS: 1
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9094"]
      interval: 15s

  demo:
    <<: *trimtab
    command: [demo, --serve, /etc/trimtab/trimtab.toml]
    depends_on:
      kafka: {condition: service_healthy}
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, test, -f, /data/reference.csv]  # The demo writes the reference that the worker needs.

  worker:
    <<: *trimtab
    command: [run, --config, /etc/trimtab/trimtab.toml]
    ports: ["127.0.0.1:9464:9464"]
    stop_grace_period: 40s
    depends_on:
      demo: {condition: service_healthy}
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9464/readyz')"]

  prometheus:
    image: prom/prometheus:v3.16.0
    command: [--config.file=/etc/trimtab/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/trimtab/prometheus:ro"]
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    image: prom/alertmanager:v0.35.0
    command: [--config.file=/etc/trimtab/alertmanager.yml, --storage.path=/alertmanager, --cluster.listen-address=]
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["./deploy/alertmanager.yml:/etc/trimtab/alertmanager.yml:ro"]
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9093/-/ready"]

  grafana:
    image: grafana/grafana:13.3.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/trimtab/dashboards/fleet.json
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/trimtab/dashboards:ro
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  reference:
