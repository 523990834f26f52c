"""An engine's HTTP server, as its users start it."""

import os
import signal
import socket
import subprocess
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
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def server(*command):
    """Gives a function that posts to it."""
    port, session = free_port(), requests.Session()
    session.trust_env = False
    url = f"http://127.0.0.1:{port}"
    arguments = [*map(str, command), "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(arguments, start_new_session=True) as process:
        try:
            while not _is_healthy(session, url):
                assert process.poll() is None
                time.sleep(0.5)
            yield lambda path, **body: session.post(url + path, json=body).json()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_healthy(session, url):
    with suppress(requests.ConnectionError):
        return session.get(f"{url}/health").ok
    return False
