{{/*
The enabled roles, as a YAML map from `node` and `edge` to the role's values with what follows from
them: name, labels, selector, ports, flags and capabilities.
*/}}
{{- define "ringway.roles" -}}
{{- $roles := dict -}}
{{- $prefix := ternary .Release.Name (printf "%s-ringway" .Release.Name) (contains "ringway" .Release.Name) -}}
{{- range $key := list "node" "edge" -}}
  {{- $values := get $.Values $key -}}
  {{- if $values.enabled -}}
    {{- $role := include (printf "ringway.%s" $key) $values | fromYaml -}}
    {{- $selector := dict "app.kubernetes.io/name" "ringway" "app.kubernetes.io/instance" $.Release.Name "app.kubernetes.io/component" $key -}}
    {{- $_ := set $role "name" (printf "%s-%s" ($prefix | trunc 50 | trimSuffix "-") $key) -}}
    {{- $_ := set $role "selector" $selector -}}
    {{- $_ := set $role "labels" (merge (dict "app.kubernetes.io/version" $.Chart.AppVersion "app.kubernetes.io/managed-by" $.Release.Service) $selector) -}}
    {{- $_ := set $role "values" $values -}}
    {{- $_ := set $roles $key $role -}}
  {{- end -}}
{{- end -}}
{{- toYaml $roles -}}
{{- end -}}

{{- define "ringway.node" -}}
healthzPort: {{ .healthzPort | default (.replaceKubeProxy | empty | ternary 7256 10256) }}
metricsPort: {{ .metricsPort | default (.replaceKubeProxy | empty | ternary 7249 10249) }}
capabilities: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW]
flags:
  - --kubernetes=node
  {{- if .replaceKubeProxy }}
  - --replace-kube-proxy
  {{- end }}
  {{- with without (list .servicePath) "auto" | compact | first }}
  - --service-path={{ . }}
  {{- end }}
  {{- with .clusterCIDRs }}
  - {{ printf "--cluster-cidr=%s" (join "," .) | quote }}
  {{- end }}
  {{- with .nodePortAddresses }}
  - {{ printf "--nodeport-addresses=%s" (join "," .) | quote }}
  {{- end }}
{{- end -}}

{{- define "ringway.edge" -}}
healthzPort: {{ .healthzPort | default 7257 }}
metricsPort: {{ .metricsPort | default 7250 }}
{{- /* YAML reads a bare `off` as false. */}}
{{- $announce := .announce | default "off" }}
needsTun: {{ eq $announce "route" }}
capabilities:
  {{- if ne $announce "off" }}
  - NET_ADMIN
  {{- end }}
  - NET_BIND_SERVICE
  {{- if ne $announce "off" }}
  - NET_RAW
  {{- end }}
flags:
  - --kubernetes=edge
  {{- with .addressPool }}
  - {{ printf "--address-pool=%s" (join "," .) | quote }}
  {{- end }}
  {{- if .addressPools }}
  - --config=/etc/ringway/ringway.toml
  {{- end }}
  {{- with without (list .edgePath) "auto" | compact | first }}
  - --edge-path={{ . }}
  {{- end }}
  {{- with without (list .loadBalancerClass) "ringway/edge" | compact | first }}
  - {{ printf "--load-balancer-class=%s" . | quote }}
  {{- end }}
  - --announce={{ $announce }}
  {{- with .announceInterface }}
  - {{ printf "--announce-interface=%s" . | quote }}
  {{- end }}
  {{- if .claimClassless }}
  - --claim-classless
  {{- end }}
{{- end -}}

{{/*
The --instance of an edge, or nothing for the default. It takes the role and the namespace.

Releases on one node differ in their health ports, so the port names the instance. A takeover cannot
change the instance, so an installed edge keeps the one that it has.
*/}}
{{- define "ringway.edgeInstance" -}}
{{- $instance := ternary "" (printf "edge_%d" (int .role.healthzPort)) (eq (int .role.healthzPort) 7257) -}}
{{- with lookup "apps/v1" "DaemonSet" .namespace .role.name -}}
  {{- $arguments := (first .spec.template.spec.containers).args | join " " -}}
  {{- $instance = regexFind "--instance[= ][a-z0-9_]+" $arguments | trimPrefix "--instance" | trimAll "= " -}}
{{- end -}}
{{- if not (regexMatch "(^| )--instance[= ]" (join " " .role.values.extraArgs)) -}}
  {{- $instance -}}
{{- end -}}
{{- end -}}

{{- define "ringway.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* A loopback address that follows from this text, and is never in 127.0.0.0/16. */}}
{{- define "ringway.loopback" -}}
{{- $hash := sha256sum . | adler32sum | atoi -}}
127.{{ mod $hash 251 | add1 }}.{{ mod $hash 241 }}.{{ mod $hash 239 | add1 }}
{{- end -}}
