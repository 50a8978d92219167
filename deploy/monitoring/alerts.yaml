# Prometheus rules. They work under any job name, and alerts.test.yaml tests them.
groups:
  - name: ringway
    rules:
      # A target counts as ours for a day after it last answered as Ringway.
      - alert: RingwayDown
        expr: up == 0 and on (job, instance) last_over_time(ringway_build_info[1d])
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Ringway on {{ $labels.instance }} does not answer"
          description: "If the process is gone, so is its traffic. Read its log."

      - alert: RingwayWorkerStalled
        expr: ringway_workers_stalled > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A worker on {{ $labels.instance }} is not running"
          description: "Its connections hang. Look for CPU starvation, and otherwise restart."

      - alert: RingwayRestarting
        expr: changes(ringway_start_time_seconds[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Ringway on {{ $labels.instance }} keeps starting anew"
          description: "A crash cuts every connection. Read its log, and look for the OOM killer."

      # A pool that is empty and has no clients, as a Service scaled to zero is, pages no one.
      - alert: RingwayNoBackend
        expr: |
          sum without (cause) (rate(ringway_connection_errors_total{cause="no_backend"}[3m])) > 0
          or sum without (cause) (rate(ringway_datagrams_dropped_total{cause="no_backend"}[3m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.listener }} on {{ $labels.instance }} finds no backend for its clients"
          description: "`ringway status` shows each backend's last failure."

      # This leaves out Kubernetes, where the edge's probe fails on each node without a pod of the Service.
      - alert: RingwayBackendDown
        expr: |
          ringway_backend_up == 0 and ringway_backend_draining == 0
          unless on (job, instance) ringway_kubernetes_services
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.pool }} fails its check on {{ $labels.instance }}"
          description: "`ringway status` says why. For planned work, drain it first."

      - alert: RingwayBackendFailing
        expr: |
          sum without (cause) (rate(ringway_backend_errors_total[5m]))
          > 0.05 * rate(ringway_backend_connections_total[5m])
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.pool }} fails clients of {{ $labels.instance }}"
          description: "Its errors are over 5% of its connections. Retries may hide that from clients."

      - alert: RingwayClientsQueued
        expr: ringway_pool_connections_queued > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Clients of {{ $labels.pool }} wait on {{ $labels.instance }}"
          description: "Every backend is at its max_connections. Add backends, or raise that."

      - alert: RingwayListenerFull
        expr: rate(ringway_connection_errors_total{cause="listener_limit"}[3m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.listener }} on {{ $labels.instance }} turns clients away"
          description: "It is at its max_connections."

      - alert: RingwayOutOfResources
        expr: increase(ringway_resource_exhausted_total{resource=~"descriptors|ports|memory"}[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Ringway on {{ $labels.instance }} ran out of {{ $labels.resource }}"
          description: "New clients wait or are refused. Its log names the limit to raise."

      - alert: RingwayDroppingDatagrams
        expr: |
          sum without (cause) (rate(ringway_datagrams_dropped_total{cause=~"receive_overflow|send_overflow"}[5m]))
          > 0.01 * sum without (direction) (rate(ringway_datagrams_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.listener }} on {{ $labels.instance }} drops over 1% of its datagrams"
          description: "Socket buffers overflow. Add workers, or raise net.core.rmem_max and wmem_max."

      - alert: RingwayReloadRefused
        expr: ringway_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Ringway on {{ $labels.instance }} refused its file"
          description: "The old configuration serves, but a restart would fail. `ringway status` says why."

      - alert: RingwayNameUnresolved
        expr: ringway_pool_names_unresolved > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A name in {{ $labels.pool }} does not resolve on {{ $labels.instance }}"
          description: "Its last good answer stands until a restart."

      - alert: RingwayCertificateExpiring
        expr: ringway_tls_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} has under a week left"
          description: "Renew it. If the file is new already, the log says why it is not in use."

      - alert: RingwayAccessLogIncomplete
        expr: rate(ringway_access_log_lines_dropped_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Ringway on {{ $labels.instance }} drops access log lines"
          description: "Their destination is too slow, or full."

      - alert: RingwayAddressUnannounced
        expr: max by (job, address) (ringway_address_announced) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No balancer announces {{ $labels.address }}"
          description: "All are drained, or none has an available backend for it."

  - name: ringway-kubernetes
    rules:
      - alert: RingwayClusterUnreachable
        expr: ringway_kubernetes_watches_failing > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Ringway on {{ $labels.instance }} cannot follow the cluster"
          description: "It serves what it last heard. After a restart, that takes a state file."

      - alert: RingwayEdgeWithoutLeader
        expr: max by (job) (ringway_kubernetes_leader) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No edge replica holds the Lease"
          description: "New LoadBalancer Services get no address."

      - alert: RingwayServiceWarnings
        expr: max by (job) (ringway_kubernetes_warnings) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "Some Services are not served as they ask"
          description: "See `kubectl get events -A --field-selector source=ringway`."
