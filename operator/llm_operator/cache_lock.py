"""The sidecar that protects a pod's files in the node cache from eviction while the pod runs."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from llm_core.model_files.transfer.pod_directory import hold_pod_directory

_RETRY_SECONDS = 10


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 has no default handler
    os.umask(0o007)
    # The download container reports an unwritable cache. Retry, since it may find a writable one.
    while True:
        with suppress(OSError), hold_pod_directory(Path(sys.argv[1])):
            signal.pause()
        time.sleep(_RETRY_SECONDS)


if __name__ == "__main__":
    main()
