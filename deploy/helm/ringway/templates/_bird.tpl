{{/* BIRD's configuration, from edge.bgp. deploy/bird/balancer.conf is the same for a host. */}}
{{- define "ringway.birdConfig" -}}
log stderr all;
{{ with .routerIdFrom -}}
router id from {{ . }};
{{- else -}}
# These devices have the same address on every node.
router id from -"rw*", -"kube-*", -"nodelocaldns", -"docker*", -"podman*", -"virbr*", -"br-*", "*";
{{- end }}

protocol device { }
{{ range $family := list 4 6 }}
protocol kernel ringway{{ $family }} {
    kernel table 213;
    learn;
    scan time 2;
    ipv{{ $family }} { import all; export none; };
}
{{ end }}
{{- if .bfd }}
protocol bfd {
    interface "*" { interval {{ int .bfdIntervalMilliseconds }} ms; multiplier 3; };
    multihop { interval {{ int .bfdIntervalMilliseconds }} ms; multiplier 3; };
}
{{ end }}
{{- range $index, $peer := .peers }}
protocol bgp peer{{ add1 $index }} {
    local port {{ int $.localPort }} as {{ int64 $.localASN }};
    neighbor {{ .address }} port {{ .port | default 179 | int }} as {{ int64 .asn }};
    hold time {{ int $.holdTimeSeconds }};
    graceful restart off;
    connect delay time 1;
    connect retry time 2;
    error wait time 1, 8;
    {{- if .multihop }}
    multihop;
    {{- end }}
    {{- with .password }}
    password "{{ . }}";
    {{- end }}
    {{- if $.bfd }}
    bfd on;
    {{- end }}
    ipv{{ contains ":" .address | ternary 6 4 }} { import none; export all; next hop self; };
}
{{ end }}
{{- end -}}
