"""`make bench`: run the benchmarks, and write their tables to benchmarks/results/tables.md."""

import argparse
import json
import logging
from dataclasses import asdict
from pathlib import Path

from . import circuits, commands, dtypes, extraction, gpu_counts, hybrids, prefixes, probes, scaling, storage, sweeps
from .common import Peers, Row, tables

PARTS = {
    "extraction": extraction.run,
    "unusual": extraction.run_unusual,
    "sweeps": sweeps.run,
    "prefixes": prefixes.run,
    "hybrids": hybrids.run,
    "circuits": circuits.run,
    "dtypes": dtypes.run,
    "gpu_counts": gpu_counts.run,
    "probes": probes.run,
    "commands": commands.run,
    "storage": storage.run,
    "scaling": scaling.run,
}
RESULTS = Path(__file__).parent / "results"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; the others keep their last results")
    parser.add_argument("--data", help="JSON Lines with `question` and `answer`; by default the demo's questions")
    parser.add_argument("--peers", help="the Python of an environment with the peers; without it, only plain hooks")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; use {', '.join(PARTS)}")
    logging.getLogger("streambank").addFilter(lambda record: "plain full passes" in record.getMessage())
    RESULTS.mkdir(exist_ok=True)
    for part in arguments.parts or PARTS:
        peers, rows = Peers(arguments.peers), []
        for row in PARTS[part](arguments.data, peers):
            print(row.job, row.markdown(), flush=True)
            rows.append(asdict(row))
        peers.close()
        (RESULTS / f"{part}.json").write_text(json.dumps(rows))
    kept = [path for part in PARTS if (path := RESULTS / f"{part}.json").exists()]
    rows = [Row(**row) for path in kept for row in json.loads(path.read_text())]
    (RESULTS / "tables.md").write_text(tables(rows), "utf-8")


main()
