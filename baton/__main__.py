"""The `baton` command's entry point."""

import signal
import sys


def main() -> None:
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # `spawn` has blocked it.
        # Imported here, so that Ctrl-C during the imports prints no traceback.
        from baton.cli.main import run

        run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
