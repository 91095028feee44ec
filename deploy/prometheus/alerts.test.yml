# promtool test rules alerts.test.yml: each alert stays quiet at first, then fires.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="downbeat",instance="a"}
        values: 1x10 0x10
    alert_rule_test:
      - { alertname: DownbeatAbsent, eval_time: 12m }
      - alertname: DownbeatAbsent
        eval_time: 14m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No Downbeat node answers
              description: Nothing is being started, or Prometheus lacks a valid read token.

  - interval: 1m
    input_series:
      - series: up{job="downbeat",instance="a"}
        values: 1x10 0x10
    alert_rule_test:
      - { alertname: DownbeatNodeDown, eval_time: 15m }
      - alertname: DownbeatNodeDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat, instance: a }
            exp_annotations:
              summary: A Downbeat node does not answer
              description: Any other nodes have taken over its shards. Read its log.

  - interval: 1m
    input_series:
      - series: downbeat_store_up{job="downbeat",instance="a"}
        values: 1x10 0x10
    alert_rule_test:
      - { alertname: DownbeatStoreDown, eval_time: 11m }
      - alertname: DownbeatStoreDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical, job: downbeat, instance: a }
            exp_annotations:
              summary: A node cannot reach its store
              description: It starts nothing and answers 503 until the store is back, then recovers by itself.

  - interval: 1m
    input_series:
      - series: downbeat_shards_unowned{job="downbeat",instance="a"}
        values: 0 85 0x8 85x10
    alert_rule_test:
      - { alertname: DownbeatShardsUnowned, eval_time: 2m }
      - alertname: DownbeatShardsUnowned
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical, job: downbeat }
            exp_annotations:
              summary: Some shards have no node
              description: Their schedules are not firing. Run downbeat status and check the database.

  - interval: 1m
    input_series:
      - series: downbeat_start_lateness_seconds_bucket{job="downbeat",instance="a",le="1"}
        values: 0+100x10 1050+50x20
      - series: downbeat_start_lateness_seconds_bucket{job="downbeat",instance="a",le="10"}
        values: 0+100x31
      - series: downbeat_start_lateness_seconds_bucket{job="downbeat",instance="a",le="+Inf"}
        values: 0+100x31
    alert_rule_test:
      - { alertname: DownbeatStartsLate, eval_time: 15m }
      - alertname: DownbeatStartsLate
        eval_time: 28m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat }
            exp_annotations:
              summary: Over 1% of starts are more than 5 s late
              description: Look for slow commits, a backlog or a busy node.

  - interval: 1m
    input_series:
      - series: downbeat_runs_total{job="downbeat",instance="a",state="missed"}
        values: 0x10 1x10
      - series: downbeat_runs_total{job="downbeat",instance="a",state="succeeded"}
        values: 0+5x20
    alert_rule_test:
      - { alertname: DownbeatRunsMissed, eval_time: 10m }
      - alertname: DownbeatRunsMissed
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat }
            exp_annotations:
              summary: Slots were missed
              description: downbeat runs list --state missed gives their ranges, which can be backfilled.

  - interval: 1m
    input_series:
      - series: downbeat_runs_total{job="downbeat",instance="a",state="failed"}
        values: 0+1x20 70+50x20
      - series: downbeat_runs_total{job="downbeat",instance="a",state="succeeded"}
        values: 0+100x41
    alert_rule_test:
      - { alertname: DownbeatRunsFailing, eval_time: 20m }
      - alertname: DownbeatRunsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat }
            exp_annotations:
              summary: Over 5% of runs fail
              description: downbeat runs list --state failed gives the reasons.

  - interval: 1m
    input_series:
      - series: downbeat_backlog_age_seconds{job="downbeat",instance="a"}
        values: 0+60x30
    alert_rule_test:
      - { alertname: DownbeatBacklogOld, eval_time: 14m }
      - alertname: DownbeatBacklogOld
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat }
            exp_annotations:
              summary: A run has waited over ten minutes for its target
              description: downbeat runs list --state pending shows which.

  - interval: 1m
    input_series:
      - series: downbeat_open_breakers{job="downbeat",instance="a"}
        values: 1x4 0x5 1x20
    alert_rule_test:
      - { alertname: DownbeatTargetDown, eval_time: 15m }
      - alertname: DownbeatTargetDown
        eval_time: 23m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat }
            exp_annotations:
              summary: A target keeps failing
              description: Its circuit breaker is open, and its runs wait on disk.

  - interval: 1m
    input_series:
      - series: downbeat_kafka_lag_records{job="downbeat",instance="a"}
        values: 90000-2000x20 50000+1000x20
    alert_rule_test:
      - { alertname: DownbeatKafkaLagging, eval_time: 19m }
      - alertname: DownbeatKafkaLagging
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat }
            exp_annotations:
              summary: Kafka lag is high and not falling
              description: A full backlog pauses its partition; otherwise add nodes or partitions.

  - interval: 1m
    input_series:
      - series: downbeat_duplicate_window_seconds{job="downbeat",instance="a"}
        values: 86400x20 900x20
    alert_rule_test:
      - { alertname: DownbeatDuplicateWindowShort, eval_time: 20m }
      - alertname: DownbeatDuplicateWindowShort
        eval_time: 38m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat, instance: a }
            exp_annotations:
              summary: Duplicate keys are kept for under an hour
              description: An event that is redelivered later than that starts a second run. Raise the limit on duplicate keys.

  - interval: 1m
    input_series:
      - series: downbeat_commit_seconds_bucket{job="downbeat",instance="a",le="0.1"}
        values: 0+100x10 1050+50x20
      - series: downbeat_commit_seconds_bucket{job="downbeat",instance="a",le="5"}
        values: 0+100x31
      - series: downbeat_commit_seconds_bucket{job="downbeat",instance="a",le="+Inf"}
        values: 0+100x31
    alert_rule_test:
      - { alertname: DownbeatCommitsSlow, eval_time: 15m }
      - alertname: DownbeatCommitsSlow
        eval_time: 28m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat }
            exp_annotations:
              summary: Commits take over a second
              description: Every start waits for one. Check the store's disk and load.

  - interval: 1m
    input_series:
      - series: downbeat_clock_skew_seconds{job="downbeat",instance="a"}
        values: 0.2x10 -3x10
    alert_rule_test:
      - { alertname: DownbeatClockSkewed, eval_time: 10m }
      - alertname: DownbeatClockSkewed
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat, instance: a }
            exp_annotations:
              summary: A node's clock differs from the database's
              description: Starts wait for the slower of the two. Check time synchronisation on both.

  - interval: 1m
    input_series:
      - series: downbeat_clock_steps_total{job="downbeat",instance="a"}
        values: 0x10 1x10
    alert_rule_test:
      - { alertname: DownbeatClockStepped, eval_time: 10m }
      - alertname: DownbeatClockStepped
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat, instance: a }
            exp_annotations:
              summary: A node's clock jumped
              description: Slots inside a forward jump count as downtime; after a backward one, schedules wait.

  - interval: 1m
    input_series:
      - series: downbeat_future_cursors_total{job="downbeat",instance="a"}
        values: 0x10 1x10
    alert_rule_test:
      - { alertname: DownbeatCursorsInFuture, eval_time: 10m }
      - alertname: DownbeatCursorsInFuture
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat, instance: a }
            exp_annotations:
              summary: Schedules have already fired for a time still to come
              description: A clock was ahead. They stay quiet until real time catches up.

  - interval: 1m
    input_series:
      - series: downbeat_actor_restarts_total{job="downbeat",instance="a"}
        values: 0x10 1x10
    alert_rule_test:
      - { alertname: DownbeatActorRestarted, eval_time: 10m }
      - alertname: DownbeatActorRestarted
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: downbeat, instance: a }
            exp_annotations:
              summary: An actor panicked and was restarted
              description: It reloaded its state from the store. Please report the panic in the log.
