import os
import socket
import subprocess
import sys
from pathlib import Path


def test_two_ranks_match_one_process():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        Path(__file__).with_name("two_ranks.py"),
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    assert (
        subprocess.check_output(command, env=environment, text=True, timeout=300).count("gradients match")
        == 2
    )
