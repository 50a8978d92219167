{{- /* The pods declare no ports, so Prometheus finds them through these Services. */ -}}
{{- if .Values.exposeMetrics }}
{{- range $role := include "ringway.roles" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $role.name }}-metrics
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $role.labels | nindent 4 }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ $role.metricsPort | quote }}
spec:
  clusterIP: None
  # Scrape unready pods too, since their metrics matter most.
  publishNotReadyAddresses: true
  selector: {{- toYaml $role.selector | nindent 4 }}
  ports:
    - name: metrics
      port: {{ $role.metricsPort }}
{{- end }}
{{- end }}
