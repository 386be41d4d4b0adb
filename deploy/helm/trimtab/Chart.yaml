apiVersion: v2
name: trimtab
description: Workers that monitor ML models over Kafka and publish rejection policies, and the guard over HTTP.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
