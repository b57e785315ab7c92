"""The example that shards keys, started by torchrun as two gloo ranks on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_keys.py"


def test_two_ranks_give_the_oracles_result():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    # The shards differ in length, and the first queries see nothing of the second.
    result = subprocess.run(
        [*torchrun, EXAMPLE, "--keys", "301", "--queries", "200", "--check"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "2 ranks attended to 301 keys" in result.stdout
    assert float(re.search(r"oracle: (\S+)", result.stdout)[1]) < 1e-5
