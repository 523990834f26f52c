"""An engine's HTTP server, as its users start it."""

import multiprocessing
import os
import signal
import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

STAND_INS = Path(__file__).with_name("stand_ins")
# Without these, an engine looks for its own address by way of a public one, and reports its use.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCH_COMPILE_DISABLE": "1",  # the engines compile small helpers, for seconds each
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def server(*command):
    """Gives a function that posts to it. A function in the program's place is run in a fork."""
    port, session = free_port(), requests.Session()
    session.trust_env = False
    url = f"http://127.0.0.1:{port}"
    with forked(_run, *command, "--host=127.0.0.1", f"--port={port}") as process:
        while not _is_healthy(session, url):
            if not process.is_alive():
                raise ChildProcessError(f"the server ended with {process.exitcode}")
            time.sleep(0.1)
        yield lambda path, **body: session.post(url + path, json=body).json()


@contextmanager
def forked(function, *arguments):
    """Its children end with it."""

    def main():
        os.setsid()
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _run(program, *arguments):
    if callable(program):
        return program([*map(str, arguments)])
    return os.execv(program, [program, *arguments])


def _is_healthy(session, url):
    with suppress(requests.ConnectionError):
        return session.get(f"{url}/health").ok
    return False
