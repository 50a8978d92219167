{{- /* The named pools have no flags, so the edge reads them from a file. */ -}}
{{- with (include "ringway.roles" . | fromYaml).edge }}
{{- if .values.addressPools }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml .labels | nindent 4 }}
data:
  ringway.toml: |
    {{- range $name, $pool := .values.addressPools }}
    [address_pools.{{ toJson $name }}]
    addresses = {{ toJson $pool.addresses }}
    {{- if hasKey $pool "autoAssign" }}
    auto_assign = {{ $pool.autoAssign }}
    {{- end }}
    {{- with $pool.namespaces }}
    namespaces = {{ toJson . }}
    {{- end }}
    {{- with $pool.serviceSelector }}
    service_selector = {{ toJson . }}
    {{- end }}
    {{- with $pool.priority }}
    priority = {{ int64 . }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
