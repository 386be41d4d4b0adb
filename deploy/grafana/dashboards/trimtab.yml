apiVersion: 1
providers:
  - name: trimtab
    type: file
    allowUiUpdates: false
    options:
      path: /etc/trimtab/dashboards
