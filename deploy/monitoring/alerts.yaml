# Prometheus alert rules. Each deployment is one `job`, in one `namespace` if it has that label.
groups:
  - name: shardline
    rules:
      - alert: ShardlineAbsent
        expr: absent(shardline_kv_capacity_tokens)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router is being scraped.

      - alert: ShardlineNoShardReady
        expr: sum by (namespace, job) (shardline_kv_capacity_tokens) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No router has a shard, so requests get 503. A shard's log ends with the cause.

      - alert: ShardlineShardUnusable
        expr: >-
          max by (namespace, job, shard, state)
          (shardline_shard_state{state=~"unreachable|stalled|failed|refused"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The shard at {{ $labels.shard }} is {{ $labels.state }}.

      - alert: ShardlineShardsLost
        expr: sum by (namespace, job) (increase(tgi_batch_inference_failure[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Shards keep failing while they have requests.

      - alert: ShardlineRequestsFailing
        expr: >-
          sum by (namespace, job)
          (rate(tgi_request_failure{err=~"generation|incomplete|unavailable"}[5m]))
          / sum by (namespace, job) (rate(tgi_request_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail, through no fault of their own.

      - alert: ShardlineOverloaded
        expr: sum by (namespace, job) (rate(tgi_request_failure{err="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests get 429. Add shards, or raise --max-concurrent-requests.

      - alert: ShardlineSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(shardline_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 10 s for its first token.

      - alert: ShardlineKvCacheFull
        expr: >-
          max by (namespace, job, shard)
          (shardline_shard_kv_used_tokens / shardline_shard_kv_capacity_tokens) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The shard at {{ $labels.shard }} has no KV room for more requests.
