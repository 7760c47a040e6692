from streambank.store.store import ShardWriter


def stop_after(monkeypatch, jobs):
    commit, seen = ShardWriter.commit, []

    def failing(self, job, shards):
        if len(seen) >= jobs:
            raise RuntimeError("killed")
        seen.append(job)
        commit(self, job, shards)

    monkeypatch.setattr(ShardWriter, "commit", failing)
    return seen
