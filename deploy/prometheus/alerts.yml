# docs/observability.md says what to do about each.
groups:
  - name: draftwire
    rules:
      - alert: DraftwireVerifierDown
        expr: up{job="verifier"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The verifier does not answer.

      # /metrics answers while the model loads, and the engine's series appear only after that.
      - alert: DraftwireNotLoaded
        expr: up{job="verifier"} unless on (instance) draftwire_drafters
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: The verifier has not loaded its model.

      - alert: DraftwireNoDrafter
        expr: draftwire_drafters == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: No drafter is attached, so decoding is plain.

      # The planner backs off from a drafter that does not pay, so a collapse leaves few drafts to count.
      - alert: DraftwireAcceptanceCollapse
        expr: |
          1 + increase(draftwire_spec_decode_num_accepted_tokens_total[30m])
            / (increase(draftwire_spec_decode_num_drafts_total[30m]) >= 20) < 1.2
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The target accepts almost nothing of the drafts.

      # Cached pages are given up when needed, so only held ones count.
      - alert: DraftwireKvExhausted
        expr: |
          sum without (state) (draftwire_kv_pages{state="held"})
            / sum without (state) (draftwire_kv_pages) > 0.95
          or increase(draftwire_num_preemptions_total[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The KV cache is full of running sequences.

      # A wait is measured when it ends, so the second case is a queue that does not move.
      - alert: DraftwireQueueDelay
        expr: |
          histogram_quantile(0.95, rate(draftwire_queue_duration_seconds_bucket[5m])) > 10
          or min_over_time(draftwire_num_requests_waiting[1m]) > 0
            unless increase(draftwire_queue_duration_seconds_count[1m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests wait over 10 seconds to start.

      - alert: DraftwireErrors
        expr: |
          sum without (code) (
            rate(draftwire_requests_total{code!~"OK|CANCELLED|INVALID_ARGUMENT|NOT_FOUND|UNAUTHENTICATED"}[5m])
          ) / sum without (code) (rate(draftwire_requests_total[5m])) > 0.01
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of requests fail.
