# A router and its shards. In this folder: docker compose up --build
name: shardline

x-container: &container
  restart: unless-stopped
  stop_grace_period: 30s # a drain takes up to 25
  read_only: true
  security_opt: ["no-new-privileges:true"]

services:
  router:
    <<: *container
    image: shardline-router
    build: &build
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      args: {IMAGE: router}
    command: [router, --shard, "shard:50051"] # the name stands for every replica
    environment:
      API_KEY: ${API_KEY:-}
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [shard] # so that the router is stopped first
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:3000/health")
      start_period: 1h

  shard:
    <<: *container
    image: shardline-cpu
    build:
      <<: *build
      args: {IMAGE: cpu}
    command: [shard, --listen, "0.0.0.0:50051"]
    environment:
      MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["data:/data"]
    tmpfs: ["/tmp:exec"]
    healthcheck:
      test: [CMD, shardline, health, "127.0.0.1:50051"]
      start_period: 1h

volumes:
  data:
