import hashlib

from fleetrpc.common.limits import MIB
from fleetrpc.worker.host.disk import disk_used
from fleetrpc.worker.storage.cache import Cache


def test_tiny_files_count_for_the_blocks_that_they_take(tmp_path):
    cache = Cache(tmp_path, MIB)
    for data in (b"%d" % number for number in range(1000)):
        digest = hashlib.sha256(data).hexdigest()
        with cache.adding({digest: len(data)}) as addition:
            addition.store(digest, [data])
    assert MIB // 2 < disk_used([tmp_path / "sha256"]) <= MIB
