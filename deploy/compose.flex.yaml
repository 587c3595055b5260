# Workers that take either role, request by request, in place of the prefill and the decode worker.
#   docker compose -f compose.yaml -f compose.flex.yaml up --scale decode=4
# They keep the name of the decode service, so that the other files, such as compose.gpu.yaml, apply to them too.
services:
  router:
    environment:
      BATON_WORKERS: decode:8200
      BATON_TARGET_TTFT:
      BATON_TARGET_ITL:

  prefill:
    profiles: [fixed-roles]

  decode:
    command: [flex]
    scale: 2
