{{- range $key, $role := include "ringway.roles" . | fromYaml }}
{{- $values := $role.values }}
{{- /*
In a rollout two pods share the node's address, and the old one would answer the new one's probes.
So readiness is asked on an address that changes with the values, and only the new one has it.
*/}}
{{- $own := include "ringway.loopback" (list $.Chart.AppVersion $.Chart.Version $values (omit $.Values "node" "edge") | toJson) }}
{{- /* The brackets keep an IPv6 address apart from its port. */}}
{{- $healthz := printf "[$(HOST_IP)]:%v" $role.healthzPort }}
{{- if and $values.replaceKubeProxy (eq (int $role.healthzPort) 10256) }}
  {{- /* Balancers probe kube-proxy's port in each family. */}}
  {{- $healthz = "$(HOST_IPS)" }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $role.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $role.labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml $role.selector | nindent 6 }}
  # The new pod starts beside the old one, and takes its connections.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ $values.maxSurge }}
      maxUnavailable: 0
  minReadySeconds: 10
  template:
    metadata:
      labels: {{- merge dict $role.selector ($values.podLabels | default dict) $role.labels | toYaml | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $role.name }}
      hostNetwork: true
      # Cluster DNS may be one of the Services that we serve.
      dnsPolicy: Default
      enableServiceLinks: false
      # Leave time to remove the host's rules and routes after the drain.
      terminationGracePeriodSeconds: {{ add $values.drainDelaySeconds $values.drainTimeoutSeconds 15 }}
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        # The container declares no ports: they would keep the new pod off the old one's node.
        - name: ringway
          image: {{ include "ringway.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - run
            {{- toYaml $role.flags | nindent 12 }}
            {{- if eq $key "edge" }}
            {{- with include "ringway.edgeInstance" (dict "role" $role "namespace" $.Release.Namespace) }}
            - --instance={{ . }}
            {{- end }}
            {{- end }}
            - --node-name=$(NODE_NAME)
            {{- with $.Values.apiServer }}
            - {{ printf "--api-server=%s" . | quote }}
            {{- end }}
            - --healthz-bind-address={{ $healthz }},{{ $own }}:{{ $role.healthzPort }}
            - --metrics-bind-address={{ if $.Values.exposeMetrics }}[$(HOST_IP)]{{ else }}127.0.0.1{{ end }}:{{ $role.metricsPort }}
            - --state-file=/var/lib/ringway/state.json
            - --takeover
            # The kubelet would restart a process that exits, and the restarted one would take over again.
            - --after-takeover=wait
            - --drain-delay={{ int $values.drainDelaySeconds }}s
            - --drain-timeout={{ int $values.drainTimeoutSeconds }}s
            - --io={{ $.Values.io }}
            - --log-format={{ $.Values.logFormat }}
            - --log-level={{ $.Values.logLevel }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - name: HOST_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
            - name: HOST_IPS
              valueFrom: { fieldRef: { fieldPath: status.hostIPs } }
          # This probe uses the node's address, where the new pod answers for the old one after a takeover.
          livenessProbe:
            httpGet: { path: /livez, port: {{ $role.healthzPort }} }
            initialDelaySeconds: 10
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /healthz, host: {{ $own }}, port: {{ $role.healthzPort }} }
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            # Kubernetes gives added capabilities only to root.
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: {{ toJson $role.capabilities }}
            seccompProfile: {{ toJson $.Values.seccompProfile }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - { name: admin-socket, mountPath: /run/ringway }
            - { name: state, mountPath: /var/lib/ringway }
            {{- if $values.addressPools }}
            - { name: config, mountPath: /etc/ringway, readOnly: true }
            {{- end }}
            {{- if $role.needsTun }}
            - { name: tun, mountPath: /dev/net/tun }
            {{- end }}
      volumes:
        - name: admin-socket
          hostPath: { path: /run/{{ $role.name }}, type: DirectoryOrCreate }
        # The state outlives the pod and a reboot, so the node can serve while the API server is away.
        - name: state
          hostPath: { path: /var/lib/{{ $role.name }}, type: DirectoryOrCreate }
        {{- if $values.addressPools }}
        - name: config
          configMap: { name: {{ $role.name }} }
        {{- end }}
        {{- if $role.needsTun }}
        - name: tun
          hostPath: { path: /dev/net/tun, type: CharDevice }
        {{- end }}
{{- end }}
