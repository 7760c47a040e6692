import numpy as np

import streambank as sb
from streambank.store.store import ShardWriter


def snapshot(path):
    return {str(file): (file.stat().st_mtime_ns, file.stat().st_size) for file in path.rglob("*") if file.is_file()}


def assert_same_activations(found, expected):
    np.testing.assert_allclose(found.resid, expected.resid, atol=1e-4)
    np.testing.assert_allclose(sb.tokens(found), sb.tokens(expected), atol=1e-4)


def stop_after(monkeypatch, jobs):
    commit, seen = ShardWriter.commit, []

    def failing(self, job, shards):
        if len(seen) >= jobs:
            raise RuntimeError("killed")
        seen.append(job)
        commit(self, job, shards)

    monkeypatch.setattr(ShardWriter, "commit", failing)
    return seen
