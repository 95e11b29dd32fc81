# For `promtool test rules`. Each case has one series that must fire, and a near miss that must not.
rule_files: [../files/alerts.yaml]
tests:
  - name: only a slowdown whose whole interval is over budget
    interval: 1m
    input_series:
      - {series: 'gleaner_training_slowdown_ratio{namespace="a", training_job="slow"}', values: 0.06x30}
      - {series: 'gleaner_training_slowdown_margin_ratio{namespace="a", training_job="slow"}', values: 0.01x30}
      - {series: 'gleaner_training_slowdown_budget_ratio{namespace="a", training_job="slow"}', values: 0.02x30}
      - {series: 'gleaner_training_slowdown_ratio{namespace="a", training_job="noisy"}', values: 0.06x30}
      - {series: 'gleaner_training_slowdown_margin_ratio{namespace="a", training_job="noisy"}', values: 0.05x30}
      - {series: 'gleaner_training_slowdown_budget_ratio{namespace="a", training_job="noisy"}', values: 0.02x30}
    alert_rule_test:
      - {alertname: GleanerSlowdownOverBudget, eval_time: 10m}
      - alertname: GleanerSlowdownOverBudget
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, training_job: slow}
            exp_annotations: {summary: Borrowers slow a/slow by at least 5%.}

  - name: lateness is judged by each service's own percentile
    interval: 1m
    input_series:
      - {series: 'gleaner_router_late_requests_total{inference_namespace="a", inference="p99"}', values: 0+3x30}
      - {series: 'gleaner_router_request_duration_seconds_count{inference_namespace="a", inference="p99", code="200"}', values: 0+100x30}
      - {series: 'gleaner_service_late_budget_ratio{inference_namespace="a", inference="p99"}', values: 0.01x30}
      - {series: 'gleaner_router_late_requests_total{inference_namespace="a", inference="p95"}', values: 0+3x30}
      - {series: 'gleaner_router_request_duration_seconds_count{inference_namespace="a", inference="p95", code="200"}', values: 0+100x30}
      - {series: 'gleaner_service_late_budget_ratio{inference_namespace="a", inference="p95"}', values: 0.05x30}
    alert_rule_test:
      - alertname: GleanerTargetMissed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, inference_namespace: a, inference: p99}
            exp_annotations: {summary: 3% of the requests to a/p99 are late or fail.}

  - name: an agent on a node that we powered off is not down
    interval: 1m
    input_series:
      - {series: 'up{job="gleaner-agent-gpus", endpoint="metrics", node="broken"}', values: 0x10}
      - {series: 'up{job="gleaner-agent-gpus", endpoint="watchdog", node="broken"}', values: 1x10}
      - {series: 'up{job="gleaner-agent-gpus", endpoint="metrics", node="asleep"}', values: 0x10}
      - {series: 'gleaner_agent_ready{job="gleaner-operator", agent="agent-cores", node="never-started"}', values: 0x10}
      - {series: 'gleaner_node_power_phase{node="asleep", phase="Off"}', values: 1x10}
      - {series: 'gleaner_node_power_phase{node="stuck", phase="Failed"}', values: 1x10}
    alert_rule_test:
      - alertname: GleanerAgentDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: gleaner-agent-gpus, node: broken}
            exp_annotations: {summary: gleaner-agent-gpus does not answer on broken.}
          - exp_labels: {severity: warning, job: gleaner-agent-cores, node: never-started}
            exp_annotations: {summary: gleaner-agent-cores does not answer on never-started.}
      - alertname: GleanerNodeNotWaking
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: stuck}
            exp_annotations: {summary: stuck did not power on or off in time.}

  - name: a journal that stays stale
    interval: 1m
    input_series:
      - {series: 'gleaner_watchdog_stale_journal{job="gleaner-agent-gpus", node="stuck"}', values: 1x5}
      - {series: 'gleaner_watchdog_stale_journal{job="gleaner-agent-gpus", node="mended"}', values: 1 0x4}
    alert_rule_test:
      - alertname: GleanerStaleJournal
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: gleaner-agent-gpus, node: stuck}
            exp_annotations: {summary: What gleaner-agent-gpus changed on stuck cannot be undone.}

  - name: a loop that keeps stalling, and not one that stalled once
    interval: 1m
    input_series:
      - {series: 'gleaner_operator_loop_stalled{loop="plans"}', values: 0x5 1 1 0 1 1 0 1 1 0 1 1}
      - {series: 'gleaner_operator_loop_stalled{loop="jobs"}', values: 0x11 1 0x4}
    alert_rule_test:
      - alertname: GleanerLoopStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, loop: plans}
            exp_annotations: {summary: "The operator's plans loop has stopped making progress."}

  - name: a draw that stays over its limit, and not one that yields
    interval: 1m
    input_series:
      - {series: 'gleaner_power_limit_watts{limit="cluster"}', values: 900x10}
      - {series: 'gleaner_power_drawn_watts{limit="cluster"}', values: 950x2 890x7}
      - {series: 'gleaner_power_limit_watts{limit="rack"}', values: 400x10}
      - {series: 'gleaner_power_drawn_watts{limit="rack"}', values: 450x10}
      - {series: 'gleaner_power_drawn_watts{limit="unlimited"}', values: 450x10}
    alert_rule_test:
      - alertname: GleanerPowerLimitExceeded
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, limit: rack}
            exp_annotations: {summary: The power limit rack is exceeded by 50 W.}

  - name: standbys alone are no leader
    interval: 1m
    input_series:
      - {series: 'gleaner_operator_leader{pod="a"}', values: 1x9 0x10}
      - {series: 'gleaner_operator_leader{pod="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: GleanerNoLeader, eval_time: 9m}
      - alertname: GleanerNoLeader
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No operator leads, so new training pods and services are not seen."}
