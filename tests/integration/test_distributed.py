"""Programs that torchrun starts as two gloo ranks on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_keys.py"


def on_two_ranks(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [*torchrun, *command],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_sharded_keys_give_the_oracles_result_and_gradients():
    # The shards differ in length, and the first queries see nothing of the second.
    printed = on_two_ranks(EXAMPLE, "--keys", "301", "--queries", "200", "--check")
    assert "2 ranks attended to 301 keys" in printed
    assert float(re.search(r"oracle: (\S+)", printed)[1]) < 1e-5
    assert float(re.search(r"gradients: (\S+)", printed)[1]) < 1e-4


def test_ddp_and_fsdp():
    printed = on_two_ranks(Path(__file__).with_name("data_parallel.py"))
    assert printed.count("The gradients agree.") == 2
