apiVersion: 1
datasources:
  - name: Prometheus
    uid: trimtab-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s  # Prometheus's scrape interval. With a lower value, the rate panels show no data.
