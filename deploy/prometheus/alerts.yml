groups:
  - name: downbeat
    rules:
      - alert: DownbeatAbsent
        expr: absent(up{job="downbeat"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No Downbeat node answers
          description: Nothing is being started, or Prometheus lacks a valid read token.

      - alert: DownbeatNodeDown
        expr: up{job="downbeat"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A Downbeat node does not answer
          description: Any other nodes have taken over its shards. Read its log.

      - alert: DownbeatStoreDown
        expr: downbeat_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A node cannot reach its store
          description: It starts nothing and answers 503 until the store is back, then recovers by itself.

      - alert: DownbeatShardsUnowned
        expr: max by (job) (downbeat_shards_unowned) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Some shards have no node
          description: Their schedules are not firing. Run downbeat status and check the database.

      - alert: DownbeatStartsLate
        expr: histogram_quantile(0.99, sum by (job, le) (rate(downbeat_start_lateness_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of starts are more than 5 s late
          description: Look for slow commits, a backlog or a busy node.

      - alert: DownbeatRunsMissed
        expr: sum by (job) (increase(downbeat_runs_total{state="missed"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Slots were missed
          description: downbeat runs list --state missed gives their ranges, which can be backfilled.

      - alert: DownbeatRunsFailing
        expr: |
          sum by (job) (rate(downbeat_runs_total{state="failed"}[15m]))
          / sum by (job) (rate(downbeat_runs_total{state=~"failed|succeeded"}[15m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of runs fail
          description: downbeat runs list --state failed gives the reasons.

      - alert: DownbeatBacklogOld
        expr: max by (job) (downbeat_backlog_age_seconds) > 600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A run has waited over ten minutes for its target
          description: downbeat runs list --state pending shows which.

      - alert: DownbeatTargetDown
        expr: max by (job) (downbeat_open_breakers) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A target keeps failing
          description: Its circuit breaker is open, and its runs wait on disk.

      - alert: DownbeatKafkaLagging
        expr: |
          sum by (job) (downbeat_kafka_lag_records) > 10000
          and sum by (job) (deriv(downbeat_kafka_lag_records[5m])) >= 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Kafka lag is high and not falling
          description: A full backlog pauses its partition; otherwise add nodes or partitions.

      - alert: DownbeatDuplicateWindowShort
        expr: downbeat_duplicate_window_seconds > 0 < 3600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Duplicate keys are kept for under an hour
          description: An event that is redelivered later than that starts a second run. Raise the limit on duplicate keys.

      - alert: DownbeatCommitsSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(downbeat_commit_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Commits take over a second
          description: Every start waits for one. Check the store's disk and load.

      - alert: DownbeatClockSkewed
        expr: abs(downbeat_clock_skew_seconds) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A node's clock differs from the database's
          description: Starts wait for the slower of the two. Check time synchronisation on both.

      - alert: DownbeatClockStepped
        expr: increase(downbeat_clock_steps_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A node's clock jumped
          description: Slots inside a forward jump count as downtime; after a backward one, schedules wait.

      - alert: DownbeatCursorsInFuture
        expr: increase(downbeat_future_cursors_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Schedules have already fired for a time still to come
          description: A clock was ahead. They stay quiet until real time catches up.

      - alert: DownbeatActorRestarted
        expr: increase(downbeat_actor_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: An actor panicked and was restarted
          description: It reloaded its state from the store. Please report the panic in the log.
