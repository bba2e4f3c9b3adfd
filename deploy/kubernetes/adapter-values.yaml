# Values for the prometheus-adapter Helm chart. The series need the labels namespace and pod.
rules:
  custom:
    - seriesQuery: '{__name__=~"draftwire_num_requests_running|draftwire_num_requests_waiting|draftwire_drafter_sequences",pod!=""}'
      resources: &pods
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m])) by (<<.GroupBy>>)
    # The share of its time that a drafter works. Drafting ahead only fills idle time.
    - seriesQuery: '{__name__=~"draftwire_drafter_work_duration_seconds_sum",pod!=""}'
      resources: *pods
      name: {matches: .*, as: draftwire_drafter_busy}
      metricsQuery: sum(rate(<<.Series>>{<<.LabelMatchers>>,phase!="ahead"}[2m])) by (<<.GroupBy>>)
