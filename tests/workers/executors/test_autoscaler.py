"""On Ray's own autoscaler, from no workers. Its nodes are local processes, on loopback."""

import time
from pathlib import Path

import pytest
import services
import yaml

from benchmarks.scaling import stand_in
from streambank.workers.executors import ray_session
from streambank.workers.executors.node_types import Growth
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job

pytest.importorskip("ray.autoscaler._private.fake_multi_node.node_provider")
ENOUGH_JOBS = 600  # two minutes of them


class Enough(Exception):
    pass


def run_until(enough, memory=0, **options):
    """Run short jobs until `enough(the nodes that have run one)`, and give those nodes."""
    import ray

    seen = set()

    def where(*_):
        time.sleep(0.2)
        return ray.get_runtime_context().get_node_id()

    def done(_, node):
        seen.add(node)
        if enough(seen):
            raise Enough

    with pytest.raises(Enough):
        Placement().run([Job(where, memory=memory)] * ENOUGH_JOBS, "", "", done, **options)
    return seen


def test_a_model_waits_for_gpus_grows_to_the_most_and_outlives_every_node(tmp_path, caplog):
    with services.autoscaled_cluster(tmp_path / "config", {"gpu": ({"CPU": 1, "GPU": 1}, 2)}, num_cpus=1) as cluster:
        lost = []

        def enough(seen):
            if len(seen) == 2 and not lost:
                lost.append(services.lose_nodes(cluster))
            return len(seen) == 3

        assert ray_session.head() not in run_until(enough, model=stand_in())
    assert "Waiting for Ray to add a node with 1 GPU." in caplog.messages
    assert "The last node with 1 GPU is lost. Waiting for Ray to add one." in caplog.messages


def test_tasks_and_a_model_without_gpus_bring_up_nodes_of_unknown_types(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("streambank.workers.executors.capacity._growth_of", lambda _: Growth(None))
    with services.autoscaled_cluster(tmp_path / "config", {"cpu": ({"CPU": 1}, 2)}):
        Placement().run([Job(lambda: None, memory=1 << 20)], "", "")
        assert len(ray_session.nodes()) == 2
        assert len(run_until(lambda seen: len(seen) == 2, model=stand_in())) == 2
    assert "This Ray cluster offers no GPU, so the model runs on CPUs." in caplog.messages


def test_the_node_types_of_cluster_yaml():
    growth = Growth.from_config(yaml.safe_load((Path(__file__).parents[3] / "cluster.yaml").read_text()))
    assert growth.most_nodes("GPU") == [1] * 8 and growth.most_nodes("CPU") == [16] * 8
    assert growth.may_add({"GPU": 1, "memory": 1 << 30}) and not growth.may_add({"GPU": 2})
