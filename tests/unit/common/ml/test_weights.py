import numpy as np
import safetensors.numpy

from fleetrpc.common.ml.weights import read_shards


def test_a_hubs_snapshot_whose_blobs_are_links_again(tmp_path):
    snapshot, blobs, store = (tmp_path / name for name in ("model/snapshots/abc", "model/blobs", "store/12"))
    for folder in snapshot, blobs, store:
        folder.mkdir(parents=True)
    safetensors.numpy.save_file({"w": np.ones(2)}, store / "34")
    (blobs / "shard").symlink_to("../../store/12/34")
    (blobs / "index").write_text('{"weight_map": {"w": "model-1.safetensors"}}')
    (snapshot / "model-1.safetensors").symlink_to("../../blobs/shard")
    (snapshot / "model.safetensors.index.json").symlink_to("../../blobs/index")
    assert [weight.name for shard in read_shards(snapshot) for _, weight in shard.weights] == ["w"]
