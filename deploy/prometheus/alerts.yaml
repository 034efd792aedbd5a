groups:
  - name: fleetrpc
    rules:
      - alert: TrackerDown
        expr: up{job="fleetrpc"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The tracker {{ $labels.instance }} does not answer."}

      - alert: WaitingForNoWorker
        expr: fleetrpc_queue_length > 0 unless on (instance, key) fleetrpc_workers{state=~"free|busy|preparing"} > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Requests wait for {{ $labels.key }}, and no such worker is in service."}

      - alert: WorkersOutOfService
        expr: fleetrpc_worker_out_of_service{state=~"offline|quarantined"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The worker {{ $labels.worker }} ({{ $labels.key }}) is {{ $labels.state }}."}

      - alert: LongWaits
        expr: histogram_quantile(0.9, sum by (key, le) (rate(fleetrpc_wait_seconds_bucket[30m]))) > 900
        labels: {severity: warning}
        annotations: {summary: "One in ten requests for {{ $labels.key }} waits over 15 minutes."}

      - alert: WorkersAreBeingLost
        expr: increase(fleetrpc_leases_ended_total{reason="lost"}[1h]) > 5
        labels: {severity: warning}
        annotations: {summary: "Leases on {{ $labels.key }} keep losing their workers."}

      - alert: TrackerOverloaded
        expr: histogram_quantile(0.99, rate(fleetrpc_event_loop_lag_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The tracker runs late. Give it a core of its own, or split the fleet."}
