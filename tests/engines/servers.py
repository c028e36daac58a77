"""Starts an engine's HTTP server, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import requests

_START_SECONDS = 400


@contextlib.contextmanager
def serving(module_and_arguments, environment, ready_path):
    """Gives a function that posts JSON. The server's output goes to the test's."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *module_and_arguments, "--host=127.0.0.1", f"--port={port}"]
    server = subprocess.Popen(command, env=os.environ | environment, start_new_session=True)
    session, url = requests.Session(), f"http://127.0.0.1:{port}"
    session.trust_env = False  # no proxy

    def post(path, **body):
        response = session.post(url + path, json=body, timeout=300)
        assert response.ok, response.text
        return response.json()

    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(session, url + ready_path):
            assert server.poll() is None, "the server stopped"
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.5)
        yield post
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(session, url):
    try:
        return session.get(url, timeout=60).ok
    except requests.RequestException:
        return False
