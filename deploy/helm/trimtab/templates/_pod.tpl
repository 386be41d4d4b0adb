{{/*
A pod template that runs one trimtab command. The dict has:
  root, component  As for trimtab.metadata. The component's ConfigMap is mounted at /etc/trimtab.
  values           Values with the keys of `worker`.
  container, spec  Further fields of the container and of the pod.
  annotations      Further annotations.
*/}}
{{- define "trimtab.podTemplate" -}}
{{- $image := .root.Values.image -}}
metadata:
  labels:
    {{- merge (include "trimtab.selectorLabels" . | fromYaml) .values.podLabels | toYaml | nindent 4 }}
  {{- with merge dict .annotations .values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    {{- toYaml .root.Values.podSecurityContext | nindent 4 }}
  {{- $optionalFields := pick .values "serviceAccountName" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- range $key, $value := merge $optionalFields .spec (pick .root.Values "imagePullSecrets") }}
  {{- if $value }}
  {{- dict $key $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ printf "%s:%s" $image.repository ($image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $image.pullPolicy }}
      {{- toYaml .container | nindent 6 }}
      env:
        - {name: HOME, value: /tmp}
        {{- range $name, $value := .values.env }}
        - {name: {{ quote $name }}, value: {{ quote $value }}}
        {{- end }}
        {{- range $name, $secretKey := .values.secretEnv }}
        - name: {{ quote $name }}
          valueFrom:
            secretKeyRef: {{ toJson $secretKey }}
        {{- end }}
      resources:
        {{- toYaml .values.resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: trimtab-config, mountPath: /etc/trimtab, readOnly: true}
        - {name: trimtab-tmp, mountPath: /tmp}
        {{- with .values.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: trimtab-config
      configMap: {name: {{ include "trimtab.componentName" . }}}
    - name: trimtab-tmp
      emptyDir: {}
    {{- with .values.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
