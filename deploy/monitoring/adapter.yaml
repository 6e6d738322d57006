# Values for the prometheus-adapter chart, which give the fleet's autoscaler its two metrics.
rules:
  external:
    - seriesQuery: '{__name__=~"tgi_queue_size|tgi_batch_current_size"}'
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
