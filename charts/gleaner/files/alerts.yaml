# A Prometheus rule file. It expects the job names and labels that templates/service-monitors.yaml gives.
groups:
  - name: gleaner
    rules:
      - alert: GleanerSlowdownOverBudget
        expr: >-
          max by (namespace, training_job) (gleaner_training_slowdown_ratio - gleaner_training_slowdown_margin_ratio)
          > max by (namespace, training_job) (gleaner_training_slowdown_budget_ratio)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Borrowers slow {{ $labels.namespace }}/{{ $labels.training_job }} by at least {{ $value | humanizePercentage }}.
      - alert: GleanerTargetMissed
        expr: >-
          sum by (inference_namespace, inference) (rate(gleaner_router_late_requests_total[10m]))
          / sum by (inference_namespace, inference) (rate(gleaner_router_request_duration_seconds_count[10m]))
          > max by (inference_namespace, inference) (gleaner_service_late_budget_ratio)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.inference_namespace }}/{{ $labels.inference }} are late or fail."
      - alert: GleanerAgentDown
        expr: >-
          min by (job, node) (
            up{job=~"gleaner-agent-(cores|gpus)", endpoint="metrics"}
            or label_replace(gleaner_agent_ready, "job", "gleaner-$1", "agent", "(.+)")
          ) == 0
          unless on (node) gleaner_node_power_phase{phase=~"Stopping|Off|Waking|Failed"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} does not answer on {{ $labels.node }}."
      - alert: GleanerStaleJournal
        expr: max by (job, node) (gleaner_watchdog_stale_journal) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: What {{ $labels.job }} changed on {{ $labels.node }} cannot be undone.
      - alert: GleanerNodeNotWaking
        expr: max by (node) (gleaner_node_power_phase{phase="Failed"}) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} did not power on or off in time."
      - alert: GleanerPowerLimitExceeded
        expr: max by (limit) (gleaner_power_drawn_watts - gleaner_power_limit_watts) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The power limit {{ $labels.limit }} is exceeded by {{ $value }} W.
      - alert: GleanerLoopStalled
        expr: max by (loop) (avg_over_time(gleaner_operator_loop_stalled[5m])) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The operator's {{ $labels.loop }} loop has stopped making progress.
      - alert: GleanerNoLeader
        expr: absent(gleaner_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator leads, so new training pods and services are not seen.
