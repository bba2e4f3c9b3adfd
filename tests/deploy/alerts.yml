# For `promtool test rules`. Each case has a verifier in trouble, and others that only look so.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: verifier down
    interval: 1m
    input_series:
      - { series: 'up{job="verifier", instance="down"}', values: 1 0x9 }
      - { series: 'up{job="verifier", instance="restarted"}', values: 1x4 0 1 }
      - { series: 'up{job="drafter", instance="drafter"}', values: 0x9 }
    alert_rule_test:
      - eval_time: 5m
        alertname: DraftwireVerifierDown
        exp_alerts:
          - exp_labels: { job: verifier, instance: down, severity: critical }
            exp_annotations: { summary: The verifier does not answer. }

  - name: not loaded
    interval: 1m
    input_series:
      - { series: 'up{job="verifier", instance="looping"}', values: 1x10 0 1x10 0 1x20 }
      - { series: 'up{job="verifier", instance="downloaded"}', values: 1x40 }
      - { series: 'draftwire_drafters{job="verifier", instance="downloaded"}', values: _x20 0x20 }
    alert_rule_test:
      - eval_time: 35m
        alertname: DraftwireNotLoaded
        exp_alerts:
          - exp_labels: { job: verifier, instance: looping, severity: critical }
            exp_annotations: { summary: The verifier has not loaded its model. }

  - name: no drafter
    interval: 1m
    input_series:
      - { series: 'draftwire_drafters{instance="lost"}', values: 1 0x9 }
      - { series: 'draftwire_drafters{instance="restarted"}', values: 1x3 0 0 1 }
      - { series: 'draftwire_drafters{instance="fewer"}', values: 3 1x9 }
    alert_rule_test:
      - eval_time: 5m
        alertname: DraftwireNoDrafter
        exp_alerts:
          - exp_labels: { instance: lost, severity: warning }
            exp_annotations: { summary: "No drafter is attached, so decoding is plain." }

  - name: acceptance collapse
    interval: 1m
    input_series:
      - { series: 'draftwire_spec_decode_num_drafts_total{instance="probed"}', values: 0+2x60 }
      - { series: 'draftwire_spec_decode_num_accepted_tokens_total{instance="probed"}', values: 0x60 }
      - { series: 'draftwire_spec_decode_num_drafts_total{instance="modest"}', values: 0+100x60 }
      - { series: 'draftwire_spec_decode_num_accepted_tokens_total{instance="modest"}', values: 0+40x60 }
      - { series: 'draftwire_spec_decode_num_drafts_total{instance="quiet"}', values: 0x30 5x30 }
      - { series: 'draftwire_spec_decode_num_accepted_tokens_total{instance="quiet"}', values: 0x60 }
    alert_rule_test:
      - eval_time: 45m
        alertname: DraftwireAcceptanceCollapse
        exp_alerts:
          - exp_labels: { instance: probed, severity: warning }
            exp_annotations: { summary: The target accepts almost nothing of the drafts. }

  - name: KV exhaustion
    interval: 1m
    input_series:
      - { series: 'draftwire_kv_pages{instance="full", state="held"}', values: 98x20 }
      - { series: 'draftwire_kv_pages{instance="full", state="free"}', values: 2x20 }
      - { series: 'draftwire_kv_pages{instance="warm", state="held"}', values: 10x20 }
      - { series: 'draftwire_kv_pages{instance="warm", state="cached"}', values: 90x20 }
      - { series: 'draftwire_num_preemptions_total{instance="thrashing"}', values: 0+1x20 }
      - { series: 'draftwire_num_preemptions_total{instance="once"}', values: 0x8 1x11 }
    alert_rule_test:
      - eval_time: 10m
        alertname: DraftwireKvExhausted
        exp_alerts:
          - exp_labels: { instance: full, severity: warning }
            exp_annotations: &full { summary: The KV cache is full of running sequences. }
          - exp_labels: { instance: thrashing, severity: warning }
            exp_annotations: *full

  - name: queue delay
    interval: 15s
    input_series:
      - { series: 'draftwire_queue_duration_seconds_bucket{instance="slow", le="10.24"}', values: 0+8x60 }
      - { series: 'draftwire_queue_duration_seconds_bucket{instance="slow", le="20.48"}', values: 0+10x60 }
      - { series: 'draftwire_queue_duration_seconds_bucket{instance="slow", le="+Inf"}', values: 0+10x60 }
      - { series: 'draftwire_queue_duration_seconds_count{instance="slow"}', values: 0+10x60 }
      - { series: 'draftwire_queue_duration_seconds_bucket{instance="busy", le="5.12"}', values: 0+10x60 }
      - { series: 'draftwire_queue_duration_seconds_bucket{instance="busy", le="+Inf"}', values: 0+10x60 }
      - { series: 'draftwire_queue_duration_seconds_count{instance="busy"}', values: 0+10x60 }
      - { series: 'draftwire_num_requests_waiting{instance="busy"}', values: 3x60 }
      - { series: 'draftwire_queue_duration_seconds_count{instance="stuck"}', values: 64x60 }
      - { series: 'draftwire_num_requests_waiting{instance="stuck"}', values: 3x60 }
      - { series: 'draftwire_queue_duration_seconds_count{instance="idle"}', values: 64x60 }
      - { series: 'draftwire_num_requests_waiting{instance="idle"}', values: 0x60 }
    alert_rule_test:
      - eval_time: 10m
        alertname: DraftwireQueueDelay
        exp_alerts:
          - exp_labels: { instance: slow, severity: warning }
            exp_annotations: &delay { summary: Requests wait over 10 seconds to start. }
          - exp_labels: { instance: stuck, severity: warning }
            exp_annotations: *delay

  - name: errors
    interval: 1m
    input_series:
      - { series: 'draftwire_requests_total{instance="failing", code="OK"}', values: 0+95x20 }
      - { series: 'draftwire_requests_total{instance="failing", code="INTERNAL"}', values: 0+5x20 }
      - { series: 'draftwire_requests_total{instance="misused", code="INVALID_ARGUMENT"}', values: 0+50x20 }
      - { series: 'draftwire_requests_total{instance="misused", code="CANCELLED"}', values: 0+50x20 }
      - { series: 'draftwire_requests_total{instance="misused", code="INTERNAL"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 10m
        alertname: DraftwireErrors
        exp_alerts:
          - exp_labels: { instance: failing, severity: critical }
            exp_annotations: { summary: Over 1% of requests fail. }
