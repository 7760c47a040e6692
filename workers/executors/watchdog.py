"""A script that waits for its parent to end, however that happens, then ends some processes and removes a folder.

Ray's agents otherwise outlive a killed driver by a minute or more.
"""

import contextlib
import shutil
import sys

import psutil


def main(folder: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # it notes the start time, so a reused id is safe
    sys.stdin.read()
    for process in psutil.wait_procs(processes, 3)[1]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
