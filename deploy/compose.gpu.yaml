# NVIDIA GPUs for each role, one by default. It needs the NVIDIA Container Toolkit and a driver for CUDA 13.
#   docker compose -f compose.yaml -f compose.gpu.yaml up
x-cuda: &cuda
  build:
    target: cuda
  environment:
    BATON_DEVICE: cuda  # so that a missing GPU is an error, not a slow worker
  shm_size: 8gb  # a limit, with room for NCCL's buffers between eight ranks

services:
  prefill:
    <<: *cuda
    image: baton-prefill:cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${BATON_PREFILL_GPU:-0}"]
              capabilities: [gpu]

  decode:
    <<: *cuda
    image: baton-decode:cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${BATON_DECODE_GPU:-1}"]
              capabilities: [gpu]
