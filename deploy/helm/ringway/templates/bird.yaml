{{- /*
BIRD beside each replica of the edge. It has pods of its own, so that a rollout of the edge, which
runs two pods on a node at once, ends no BGP session.
*/ -}}
{{- with $role := (include "ringway.roles" . | fromYaml).edge }}
{{- $bgp := $role.values.bgp | default dict }}
{{- if $bgp.peers }}
{{- $config := include "ringway.birdConfig" $bgp }}
{{- $selector := merge (dict "app.kubernetes.io/component" "bird") $role.selector }}
{{- $labels := merge dict $selector $role.labels }}
# A Secret, since the file has the peers' passwords.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $role.name }}-bird
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
stringData:
  bird.conf: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $role.name }}-bird
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  # One node at a time loses its sessions, and has them back before the next does.
  minReadySeconds: 10
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $role.values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: bird
          image: {{ $bgp.image | default (include "ringway.image" $) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [bird]
          args: [-f, -c, /etc/bird/bird.conf, -s, /run/bird/bird.ctl]
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW]
            seccompProfile: { type: RuntimeDefault }
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $bgp.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - { name: config, mountPath: /etc/bird, readOnly: true }
            - { name: control-socket, mountPath: /run/bird }
      volumes:
        - name: config
          secret: { secretName: {{ $role.name }}-bird }
        - name: control-socket
          emptyDir: {}
{{- end }}
{{- end }}
