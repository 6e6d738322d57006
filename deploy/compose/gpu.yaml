# One shard over all NVIDIA GPUs: docker compose -f compose.yaml -f gpu.yaml up --build
services:
  shard:
    image: shardline-cuda
    build:
      args: {IMAGE: cuda}
    shm_size: 1gb # for NCCL
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
