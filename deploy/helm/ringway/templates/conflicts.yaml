{{- /* Makes no object. It refuses the values that are each valid but cannot work together. */ -}}
{{- $roles := include "ringway.roles" . | fromYaml -}}
{{- with .Values -}}

{{- if not $roles -}}
  {{- fail "node.enabled and edge.enabled are both false; enable at least one" -}}
{{- end -}}

{{- if and .apiServer (not (regexMatch "^https://[^/ ]+(/[^ ]*)?$" .apiServer)) -}}
  {{- fail (printf "apiServer: %q is not a URL such as https://192.0.2.1:6443" .apiServer) -}}
{{- end -}}

{{- if .node.replaceKubeProxy -}}
  {{- if not .node.enabled -}}
    {{- fail "node.replaceKubeProxy needs node.enabled" -}}
  {{- end -}}
  {{- $advice := "nothing serves the API server's ClusterIP until Ringway does; give its real address, such as https://192.0.2.1:6443" -}}
  {{- if not .apiServer -}}
    {{- fail (printf "node.replaceKubeProxy needs apiServer: %s" $advice) -}}
  {{- end -}}
  {{- $host := (urlParse .apiServer).hostname -}}
  {{- /* Empty where there is no cluster to ask, as in `helm template`. */ -}}
  {{- $clusterIPs := lookup "v1" "Service" "default" "kubernetes" | dig "spec" "clusterIPs" list -}}
  {{- if or (has $host $clusterIPs) (regexMatch "^kubernetes(\\.default(\\.svc(\\..*)?)?)?$" (lower $host)) -}}
    {{- fail (printf "apiServer cannot be %s with node.replaceKubeProxy: %s" $host $advice) -}}
  {{- end -}}
{{- end -}}

{{- if .edge.enabled -}}
  {{- if not (or .edge.addressPool .edge.addressPools) -}}
    {{- fail "edge.enabled needs edge.addressPool or edge.addressPools, the addresses to give out, such as [192.0.2.16/28]" -}}
  {{- end -}}
  {{- if and .edge.addressPool (hasKey (.edge.addressPools | default dict) "default") -}}
    {{- fail "edge.addressPool and edge.addressPools.default are the same pool; keep one" -}}
  {{- end -}}
  {{- $bgp := .edge.bgp | default dict -}}
  {{- if and $bgp.peers (ne (toString .edge.announce) "route") -}}
    {{- fail "edge.bgp.peers needs edge.announce: route" -}}
  {{- end -}}
  {{- if and $bgp.peers (not $bgp.localASN) -}}
    {{- fail "edge.bgp.peers needs edge.bgp.localASN, the replicas' own AS number" -}}
  {{- end -}}
  {{- if and (or $bgp.localASN $bgp.bfd) (not $bgp.peers) -}}
    {{- fail "edge.bgp has no effect without edge.bgp.peers" -}}
  {{- end -}}
  {{- range .edge.extraArgs -}}
    {{- if and $.Values.edge.addressPools (regexMatch "^--config(=|$)" .) -}}
      {{- fail "edge.extraArgs: --config is the chart's to set with edge.addressPools; remove it" -}}
    {{- end -}}
    {{- if and $bgp.peers (hasPrefix "--announce-table" .) -}}
      {{- fail "edge.extraArgs: the chart's BIRD reads table 213; remove --announce-table" -}}
    {{- end -}}
  {{- end -}}
  {{- if and .edge.announceInterface (ne (toString .edge.announce) "l2") -}}
    {{- fail "edge.announceInterface needs edge.announce: l2" -}}
  {{- end -}}
{{- end -}}

{{- if and (eq .io "io_uring") (eq .seccompProfile.type "RuntimeDefault") -}}
  {{- fail "io: io_uring is blocked by seccompProfile.type: RuntimeDefault; use Localhost with Ringway's profile, or io: auto" -}}
{{- end -}}
{{- if eq (eq .seccompProfile.type "Localhost") (empty .seccompProfile.localhostProfile) -}}
  {{- fail "seccompProfile.localhostProfile and seccompProfile.type: Localhost need each other" -}}
{{- end -}}

{{- /* The roles share each node's ports, with kube-proxy too. */ -}}
{{- $owners := dict -}}
{{- if not .node.replaceKubeProxy -}}
  {{- $owners = dict "10256" "kube-proxy" "10249" "kube-proxy" -}}
{{- end -}}
{{- range $key, $role := $roles -}}
  {{- range $field := list "healthzPort" "metricsPort" -}}
    {{- $port := get $role $field | toString -}}
    {{- with get $owners $port -}}
      {{- fail (printf "%s.%s: port %s is taken by %s; choose another" $key $field $port .) -}}
    {{- end -}}
    {{- $_ := set $owners $port (printf "%s.%s" $key $field) -}}
  {{- end -}}
{{- end -}}

{{- /* The flags that the chart gives, and the value behind each. ROLE stands for the role. */ -}}
{{- $fields := dict
  "address-pool" "edge.addressPool"
  "announce" "edge.announce"
  "announce-interface" "edge.announceInterface"
  "api-server" "apiServer"
  "claim-classless" "edge.claimClassless"
  "cluster-cidr" "node.clusterCIDRs"
  "drain-delay" "ROLE.drainDelaySeconds"
  "drain-timeout" "ROLE.drainTimeoutSeconds"
  "edge-path" "edge.edgePath"
  "healthz-bind-address" "ROLE.healthzPort"
  "io" "io"
  "kubernetes" "ROLE.enabled"
  "load-balancer-class" "edge.loadBalancerClass"
  "log-format" "logFormat"
  "log-level" "logLevel"
  "master" "apiServer"
  "metrics-bind-address" "ROLE.metricsPort"
  "nodeport-addresses" "node.nodePortAddresses"
  "replace-kube-proxy" "node.replaceKubeProxy"
  "service-path" "node.servicePath"
-}}
{{- $fixed := list "admin-socket" "after-takeover" "hostname-override" "node-name" "takeover" -}}
{{- range $key, $role := $roles -}}
  {{- range $role.values.extraArgs -}}
    {{- $flag := regexFind "^--[a-z-]+" . | trimPrefix "--" -}}
    {{- if has $flag $fixed -}}
      {{- fail (printf "%s.extraArgs: --%s is the chart's to set; remove it" $key $flag) -}}
    {{- end -}}
    {{- with get $fields $flag -}}
      {{- fail (printf "%s.extraArgs: in place of --%s, set %s" $key $flag (replace "ROLE" $key .)) -}}
    {{- end -}}
  {{- end -}}
  {{- range $label, $_ := $role.values.podLabels -}}
    {{- if hasKey $role.selector $label -}}
      {{- fail (printf "%s.podLabels: %s is the chart's to set; remove it" $key $label) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- end -}}
