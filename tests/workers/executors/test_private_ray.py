import contextlib
import os
import re
import shutil
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import psutil
import pytest
import services
import tiny

import streambank as sb

DRIVER = """
import os, sys
from streambank.workers.executors import collector, ray_executors
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
collector.pause()
before = dict(os.environ)
Placement(2).start_early()
early = list(ray_executors.pool.actors)
assert len(early) == 2 and "torch" not in sys.modules
import tiny, streambank as sb
prompt = {"template": tiny.TEMPLATE, "positions": tiny.POSITIONS}
sb.extract(sys.argv[1], tiny.make_rows(200), **prompt, out=sys.argv[2], workers=2)
assert ray_executors.pool.actors == early
same_home = lambda _, home: print(home == before["HOME"] == os.environ["HOME"])
Placement(2).run([Job(lambda: os.environ["HOME"])], "", "", same_home)
print(os.getpid(), flush=True)
input()
"""


def is_loopback(text):
    address = ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_it_gives_the_same_store_stays_on_loopback_and_dies_with_its_driver(model, ds, tmp_path):
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto", "-o", tmp_path / "trace"]
    traced = shutil.which("strace") and not subprocess.run([*trace, "true"], capture_output=True).returncode
    command = [*(trace if traced else []), sys.executable, "-c", DRIVER, model, tmp_path / "out"]
    environment = os.environ | services.LEAN_RAY | {"PYTHONPATH": str(Path(sb.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(tiny.__file__).parent, env=environment, **pipes) as process:
        assert process.stdout.readline() == "True\n"
        driver = psutil.Process(int(process.stdout.readline()))
        family, sockets = driver.children(recursive=True), []
        for member in [driver, *family]:
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += member.net_connections()
        driver.kill()
        assert not [p for p in psutil.wait_procs(family, 60)[1] if p.status() != psutil.STATUS_ZOMBIE]
    addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    if traced:
        addresses |= set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert len(family) > 3 and addresses and all(map(is_loopback, addresses)), addresses
    found = sb.open(tmp_path / "out")
    np.testing.assert_allclose(found.resid, ds.resid, atol=1e-5)
    np.testing.assert_allclose(sb.tokens(found), sb.tokens(ds), atol=1e-5)


def test_a_loaded_model_is_not_sent_to_workers(model, extract, tmp_path):
    import reference

    with pytest.raises(sb.StreambankError, match="runs in this process"):
        extract(tmp_path, model=reference.load(model), workers=2)
