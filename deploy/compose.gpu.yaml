# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  gaussnode:
    image: gaussnode:0.1.0-gpu
    build:
      target: gpu
    mem_limit: 7g
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
