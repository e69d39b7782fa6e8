"""An approval that embeds on a real Dask scheduler and workers."""

import sqlite3
from contextlib import closing

import pytest

from dask_cluster import local_cluster, write_certificate
from dopafed_client.consent.approval import approve
from dopafed_client.home.cluster import connected
from dopafed_common.display import EMBEDDING, silent
from dopafed_common.errors import RunError, UserError
from dopafed_common.inputs.embedder import Embedder
from programs import eventually, in_process
from unpaced import prepare_unpaced

ALIKE, UNLIKE = {"OMP_NUM_THREADS": "1"}, {"OMP_NUM_THREADS": "1", "ATEN_CPU_CAPABILITY": "default"}
LOSE_THE_STORAGE = """
from dopafed_common.data.instances import Files
Files.sound = Files.__init__
Files.__init__ = lambda self, source, **more: Files.sound(self, source.with_name("gone.png"), **more)
"""


def features_of(node, ending):
    (path,) = node.cache.glob(f"*-float32{ending}.sqlite")
    with closing(sqlite3.connect(path)) as database:
        return dict(database.execute("SELECT key, vector FROM features WHERE key GLOB '* *' AND key NOT GLOB 'note:*'"))


def test_a_cluster_gives_the_nodes_own_features_though_a_worker_dies(site, cells, tiny_backbone, tmp_path, monkeypatch):
    site.enrol("abc", cells)
    study = site.study(model__name=str(tiny_backbone), model__image_size=32, evaluation__share=0.1)
    alone, node = site.nodes["a"], site.nodes["b"]
    for home in (alone, node):
        home.keep_proposal(study)
    approve(alone, study.digest, None)
    command = "node", "cluster", "--home", node.folder.parent

    with local_cluster(tmp_path, [ALIKE, ALIKE, UNLIKE]) as (cluster, workers):
        own = "--ca-file", cluster.ca_file, "--certificate", cluster.certificate
        assert "tls://" in in_process(*command, cluster.address.replace("tls", "tcp"), *own, status=2).err
        write_certificate(other := tmp_path / "other.pem")
        assert "same authority" in in_process(*command, cluster.address, "--ca-file", other, *own[2:], status=2).err
        with pytest.raises(UserError, match="does not see"), connected(cluster, [str(tmp_path / "absent")]):
            pass
        assert "workers now: 3" in in_process(*command, cluster.address, *own).out
        with pytest.raises(RunError, match=r"not alike: .* ATEN_CPU_CAPABILITY=default"):
            approve(node, study.digest, None)
        workers[2].kill()
        with connected(cluster, []) as client:
            eventually(lambda: len(client.nthreads()) == 2)

        embed, embedded_here, totals = Embedder.embed, [], []
        monkeypatch.setattr(Embedder, "embed", lambda *all: embedded_here.append(all) or embed(*all))

        def interrupt(job, done, total):
            if job == EMBEDDING and done > 60:
                totals.append(total)
                raise KeyboardInterrupt

        def kill_a_worker(job, done, total):
            if job == EMBEDDING and done > 20 and workers[0].poll() is None:
                totals.append(total)
                workers[0].kill()
                workers[0].wait()

        with pytest.raises(KeyboardInterrupt):
            approve(node, study.digest, None, progress=interrupt)
        assert not embedded_here
        with connected(cluster, []) as client:
            client.run(exec, "import os\nos.sound, os.access = os.access, lambda *_: False", {})
            with pytest.raises(RunError, match=r"cannot read what this node can: \S+png\. The same"):
                approve(node, study.digest, None)
            client.run(exec, "import os\nos.access = os.sound" + LOSE_THE_STORAGE, {})
            with pytest.raises(RunError, match="cannot read what this node can"):
                approve(node, study.digest, None)
            client.run(exec, "from dopafed_common.data.instances import Files\nFiles.__init__ = Files.sound", {})
        embedded_here.clear()
        approve(node, study.digest, None, progress=kill_a_worker)
    assert totals[1] < totals[0] - 60
    assert not embedded_here
    assert len(features_of(node, "-*")) == 300
    assert (features_of(node, "-*"), features_of(node, "")) == (features_of(alone, ""), {})
    assert "own machine" in in_process(*command, "--off").out

    def embeds_to_get_ready():
        with closing(node.ledger()) as ledger:
            files = node.file_list(ledger.accounts()[study.digest].approval)
        prepare_unpaced(files, [], study.terms, node.patient_key(), node.machine("cpu"), silent)
        return len(embedded_here)

    assert embeds_to_get_ready() == 0
    for path in node.cache.glob("*-float32-*"):
        path.unlink()
    assert embeds_to_get_ready() == len(features_of(node, "")) == 300
