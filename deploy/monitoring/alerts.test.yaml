# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 30s

tests:
  - name: each fault fires its alert
    interval: 15s
    input_series:
      - { series: 'up{job="lb", instance="gone"}', values: "1 1 0x100" }
      - { series: 'ringway_build_info{job="lb", instance="gone"}', values: "1 1 stale" }
      - { series: 'ringway_workers_stalled{instance="a"}', values: "1x100" }
      - { series: 'ringway_start_time_seconds{instance="a"}', values: "0+15x100" }
      - { series: 'ringway_connection_errors_total{listener="web", cause="no_backend"}', values: "0+1x100" }
      - { series: 'ringway_datagrams_dropped_total{listener="dns", cause="no_backend"}', values: "0+1x100" }
      - { series: 'ringway_backend_up{backend="b"}', values: "0x100" }
      - { series: 'ringway_backend_draining{backend="b"}', values: "0x100" }
      - { series: 'ringway_backend_errors_total{backend="b", cause="refused"}', values: "0+6x100" }
      - { series: 'ringway_backend_connections_total{backend="b"}', values: "0+100x100" }
      - { series: 'ringway_pool_connections_queued{pool="web"}', values: "3x100" }
      - { series: 'ringway_connection_errors_total{listener="web", cause="listener_limit"}', values: "0+1x100" }
      - { series: 'ringway_resource_exhausted_total{resource="ports"}', values: "0+1x100" }
      - { series: 'ringway_datagrams_dropped_total{listener="dns", cause="receive_overflow"}', values: "0+3x100" }
      - { series: 'ringway_datagrams_total{listener="dns", direction="to_backend"}', values: "0+200x100" }
      - { series: 'ringway_config_last_reload_successful{instance="a"}', values: "0x100" }
      - { series: 'ringway_pool_names_unresolved{pool="web"}', values: "1x100" }
      - { series: 'ringway_tls_certificate_expiry_timestamp_seconds{file="web.pem"}', values: "500000x100" }
      - { series: 'ringway_access_log_lines_dropped_total{instance="a"}', values: "0+1x100" }
      - { series: 'ringway_address_announced{instance="a", address="192.0.2.1"}', values: "0x100" }
      - { series: 'ringway_kubernetes_watches_failing{instance="a"}', values: "1x100" }
      - { series: 'ringway_kubernetes_leader{instance="a"}', values: "0x100" }
      - { series: 'ringway_kubernetes_warnings{instance="a"}', values: "1x100" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="RingwayDown"}', value: 1 }
          - { labels: '{alertname="RingwayWorkerStalled"}', value: 1 }
          - { labels: '{alertname="RingwayRestarting"}', value: 1 }
          - { labels: '{alertname="RingwayNoBackend"}', value: 2 }
          - { labels: '{alertname="RingwayBackendDown"}', value: 1 }
          - { labels: '{alertname="RingwayBackendFailing"}', value: 1 }
          - { labels: '{alertname="RingwayClientsQueued"}', value: 1 }
          - { labels: '{alertname="RingwayListenerFull"}', value: 1 }
          - { labels: '{alertname="RingwayOutOfResources"}', value: 1 }
          - { labels: '{alertname="RingwayDroppingDatagrams"}', value: 1 }
          - { labels: '{alertname="RingwayReloadRefused"}', value: 1 }
          - { labels: '{alertname="RingwayNameUnresolved"}', value: 1 }
          - { labels: '{alertname="RingwayCertificateExpiring"}', value: 1 }
          - { labels: '{alertname="RingwayAccessLogIncomplete"}', value: 1 }
          - { labels: '{alertname="RingwayAddressUnannounced"}', value: 1 }
          - { labels: '{alertname="RingwayClusterUnreachable"}', value: 1 }
          - { labels: '{alertname="RingwayEdgeWithoutLeader"}', value: 1 }
          - { labels: '{alertname="RingwayServiceWarnings"}', value: 1 }

  - name: what only looks like a fault fires none
    interval: 15s
    input_series:
      # Another program is down.
      - { series: 'up{job="db", instance="gone"}', values: "0x100" }
      # A restart, which also starts the counters anew.
      - { series: 'ringway_start_time_seconds{instance="a"}', values: "0x40 600x60" }
      - { series: 'ringway_connection_errors_total{listener="web", cause="no_backend"}', values: "9x40 0x60" }
      # One client found no backend.
      - { series: 'ringway_datagrams_dropped_total{listener="dns", cause="no_backend"}', values: "0x40 1x60" }
      # A backend is down for planned work, and a node has no pod of a Service.
      - { series: 'ringway_backend_up{instance="a", backend="b"}', values: "0x100" }
      - { series: 'ringway_backend_draining{instance="a", backend="b"}', values: "1x100" }
      - { series: 'ringway_backend_up{instance="edge", backend="node"}', values: "0x100" }
      - { series: 'ringway_backend_draining{instance="edge", backend="node"}', values: "0x100" }
      - { series: 'ringway_kubernetes_services{instance="edge"}', values: "1x100" }
      # Just under the thresholds.
      - { series: 'ringway_backend_errors_total{backend="b", cause="refused"}', values: "0+4x100" }
      - { series: 'ringway_backend_connections_total{backend="b"}', values: "0+100x100" }
      - { series: 'ringway_datagrams_dropped_total{listener="dns", cause="receive_overflow"}', values: "0+1x100" }
      - { series: 'ringway_datagrams_total{listener="dns", direction="to_backend"}', values: "0+200x100" }
      - { series: 'ringway_tls_certificate_expiry_timestamp_seconds{file="web.pem"}', values: "700000x100" }
      # Streams are copied while there is no pipe.
      - { series: 'ringway_resource_exhausted_total{resource="pipes"}', values: "0+1x100" }
      # This balancer is a standby.
      - { series: 'ringway_address_announced{instance="a", address="192.0.2.1"}', values: "0x100" }
      - { series: 'ringway_address_announced{instance="b", address="192.0.2.1"}', values: "1x100" }
      - { series: 'ringway_kubernetes_leader{instance="a"}', values: "0x100" }
      - { series: 'ringway_kubernetes_leader{instance="b"}', values: "1x100" }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[20m])
        eval_time: 20m
        exp_samples: []
