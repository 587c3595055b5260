"""The sets of commands that take a flag."""

# `baton doctor` checks whether `baton serve` would run, so it takes the same flags.
SERVE = ("serve", "doctor")
STATUS = ("status",)
BENCH = ("bench",)

# These commands run one role, started by hand or by the launcher.
ROUTER = ("router",)
ONE_WORKER = ("prefill", "decode", "flex")
ONE_ROLE = (*ROUTER, *ONE_WORKER)

# These commands run a role alone, or as part of a whole cluster.
WITH_ROUTER = (*SERVE, *ROUTER)
WITH_WORKERS = (*SERVE, *ONE_WORKER)
WITH_DECODE = (*SERVE, "decode", "flex")
WITH_ANY_ROLE = (*SERVE, *ONE_ROLE)
