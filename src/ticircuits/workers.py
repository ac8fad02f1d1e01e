"""Start-up of a worker process. Free of torch, so that it takes effect at once."""

import os
import signal
import threading
import time

import psutil

import ticircuits


def serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it holding a run folder's lock."""

    def watch() -> None:
        try:
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    _ = ticircuits.train  # a job would import it too, but with the garbage collector running
