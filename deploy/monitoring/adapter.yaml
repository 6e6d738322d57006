# Values for the prometheus-adapter chart, which give the fleet's autoscaler its two metrics.
rules:
  external:
    - seriesQuery: '{__name__=~"tgi_queue_size|tgi_batch_current_size"}'
      resources:
        overrides:
          namespace: {resource: namespace}
      # Only the fleet's routers count: TGI and our other layouts use the same names. The sum comes
      # before the average, or a router and the one that replaced it would both count in full.
      metricsQuery: >-
        avg_over_time(sum(<<.Series>>{<<.LabelMatchers>>,pod=~".*shardline-router-.*"})[1m:5s])
