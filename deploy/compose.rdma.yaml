# Pages move by Mooncake over RDMA, with or without compose.gpu.yaml.
#   docker compose -f compose.yaml -f compose.gpu.yaml -f compose.rdma.yaml up
# The workers stay on the bridge, since Mooncake's ports have no authentication.
x-rdma: &rdma
  environment:
    BATON_TRANSPORT: mooncake
    BATON_MOONCAKE_PROTOCOL: rdma
  devices:
    - /dev/infiniband:/dev/infiniband
  ulimits:
    memlock: -1  # RDMA pins the pool

services:
  prefill: *rdma
  decode: *rdma
