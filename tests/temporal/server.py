"""A real Temporal server, and workers in processes of their own."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.support.checks import ROOT, program
from tests.support.server import free_port


@contextmanager
def temporal_server():
    """Yields its address."""
    port = free_port()
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "-p", port]
    command += ["--http-port", free_port(), "--metrics-port", free_port()]
    command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    variables = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    process = subprocess.Popen(
        list(map(str, command)), env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        # It prints its addresses when it is ready.
        assert process.stdout.readline(), "temporal exited"
        with socket.socket() as probe:
            while probe.connect_ex(("127.0.0.1", port)):
                time.sleep(0.05)
        yield f"127.0.0.1:{port}"
    finally:
        process.kill()
        process.communicate()


@contextmanager
def worker_processes(address, task_queue, folder, **variables):
    """Yields a function that starts `spanwise worker`, and returns its process once it is ready."""
    started = []

    def start(*arguments):
        log = folder / f"worker-{len(started)}.log"
        command = [sys.executable, "-m", "spanwise", "worker", *arguments, "--temporal", address]
        with log.open("w") as errors:
            process = subprocess.Popen(
                [*command, "--task-queue", task_queue],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
                stderr=errors,
            )
        started.append(process)
        while "Running" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        return process

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()
