import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tvm
from tvm.contrib import tvmjs

from fleetrpc.client import FleetError, WeightsError

_random = np.random.default_rng(0)
WEIGHTS = {
    "odd": np.arange(15, dtype="int8"),
    "half": _random.random(7).astype("float16"),
    "p_0": _random.random((300, 1000), "float32"),
    "p_1": _random.random((300, 1000), "float32"),
    "scalar": np.array(3, "int64"),
    "flags": np.array([True, False]),
    "brain": _random.random(5).astype(ml_dtypes.bfloat16),
}


@pytest.fixture(scope="module", params=[[], ["tvm"], ["tvm", "tvm_ffi"]], ids=["TVM", "tvm-ffi", "no TVM"])
def hidden(request):
    return request.param


def dump(folder, weights=WEIGHTS, encoding="raw"):
    tvmjs.dump_tensor_cache(weights, str(folder), encoding, shard_cap_mb=1, show_progress=False)
    return folder


def assert_same(tensors, arrays):
    fetched = [tensor.numpy() for tensor in tensors]
    assert [(a.dtype, a.shape, a.tobytes()) for a in fetched] == [(a.dtype, a.shape, a.tobytes()) for a in arrays]


@pytest.mark.parametrize("encoding", ["raw", "f32-to-bf16"])
def test_tvms_caches_read_as_tvm_reads_them(session, tmp_path, encoding):
    expected, _ = tvmjs.load_tensor_cache(str(dump(tmp_path, encoding=encoding)), tvm.cpu())
    names = [*reversed(WEIGHTS), "odd"]
    for _ in "sent", "from the cache":
        session.params.load(tmp_path)
        tensors = session.params.by_name(names)
        assert_same(tensors, [expected[name].numpy() for name in names])
        assert session.get_function("evaluate")("{each.ctypes.data % 64 for each in args[0]} == {0}", tensors)
    with pytest.raises(WeightsError, match="no weight is named 'hafl'; did you mean 'half'"):
        session.params.by_name(["odd", "hafl"])


def test_safetensors_alone_and_with_an_index(session, tmp_path):
    weights = {**WEIGHTS, "nothing": np.zeros((0, 3), "float32")}
    safetensors.numpy.save_file(weights, tmp_path / "one.safetensors", {"format": "np"})
    session.params.load(tmp_path)
    assert_same(session.params.by_name(weights), weights.values())
    safetensors.numpy.save_file({"odd": WEIGHTS["half"]}, tmp_path / "two.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"odd": "two.safetensors"}}')
    session.params.load(tmp_path)
    assert_same(session.params.by_name(["odd", "flags"]), [WEIGHTS["half"], WEIGHTS["flags"]])


def test_only_what_is_asked_for_travels_and_only_once(shared_lab, tmp_path):
    weights = {name: _random.random(100_000, "float32") for name in "abc"}
    dump(tmp_path, weights)
    for names, travelling in ("a", 1), ("ab", 1), ("ba", 0):
        with shared_lab.client.request("board") as session:
            reports = [0]
            session.params.load(tmp_path, progress=lambda done, _, reports=reports: reports.append(done))
            tensors = session.params.by_name(list(names))
            assert_same(tensors, [weights[name] for name in names])
            assert reports[-1] == travelling * 400_000
            session.get_function("evaluate")("[each.fill(0) for each in args[0]]", tensors)


@pytest.mark.parametrize("pool", ["tensor_cache", "ndarray_cache"])
def test_the_vm_builtins(session, tmp_path, pool):
    def builtin(name, *arguments):
        return session.get_function(f"vm.builtin.{name}")(*arguments)

    session.params.load(dump(tmp_path))
    pair = [WEIGHTS["p_0"], WEIGHTS["p_1"]]
    assert_same(builtin("param_array_from_cache", "p", -1), pair)
    assert_same(builtin("param_array_from_cache_by_name", ["p_1", "p_0"]), pair[::-1])
    assert_same(builtin("param_array_from_cache_by_name_unpacked", "p_0", "p_1"), pair)
    assert_same(builtin("param_module_from_cache", "p", 2)["get_params"](), pair)
    module = builtin("param_module_from_cache_by_name", ["brain", "odd"])
    with pytest.raises(FleetError, match="absent"):
        builtin("param_array_from_cache_by_name", ["absent"])
    with pytest.raises(FleetError, match="already"):
        builtin(f"{pool}.update", "odd", session.tensor(pair[0]))
    builtin(f"{pool}.update", "odd", session.tensor(pair[0]), True)
    assert_same([*session.params.by_name(["odd"]), builtin(f"{pool}.get", "odd")], pair[:1] * 2)
    builtin(f"{pool}.remove", "odd")
    assert builtin(f"{pool}.get", "odd") is None
    builtin(f"{pool}.clear")
    assert_same(module["get_params"](), [WEIGHTS["brain"], WEIGHTS["odd"]])
    (tmp_path / "tensor-cache.json").rename(tmp_path / f"{pool.replace('_', '-')}.json")
    session.upload(tmp_path, "weights")
    builtin(f"{pool}.load", "weights", 1, 0)
    assert_same(builtin("param_array_from_cache", "p", 2), pair)


@pytest.mark.parametrize("hidden", [["tvm", "tvm_ffi"]], indirect=True, ids=["no TVM"])
@pytest.mark.parametrize(
    ("level", "change", "message"),
    [
        ("shard", {"dataPath": "../outside"}, "must be relative"),
        ("shard", {"dataPath": "/etc/passwd"}, "must be relative"),
        ("shard", {"dataPath": "link"}, "symbolic link"),
        ("shard", {"dataPath": "absent"}, "cannot read"),
        ("shard", {"nbytes": 3}, "should have 3"),
        ("shard", {"md5sum": "0" * 32}, "MD5"),
        ("shard", {"format": "zip"}, "unknown format"),
        ("tensor", {"byteOffset": 1}, "does not lie within"),
        ("tensor", {"byteOffset": -1}, "does not lie within"),
        ("tensor", {"shape": [16]}, "has 15 bytes"),
        ("tensor", {"shape": "15"}, "shape: expected list"),
        ("tensor", {"dtype": "object"}, "unknown dtype"),
    ],
)
def test_a_manifest_that_lies_is_refused(session, tmp_path, level, change, message):
    path = dump(tmp_path / "weights", {"odd": WEIGHTS["odd"]}) / "tensor-cache.json"
    (tmp_path / "outside").write_bytes(bytes(15))
    path.with_name("link").symlink_to(tmp_path / "outside")
    manifest = json.loads(path.read_text())
    shard = manifest["records"][0]
    (shard if level == "shard" else shard["records"][0]).update(change)
    path.write_text(json.dumps(manifest))
    with pytest.raises(WeightsError, match=message):
        session.params.load(path.parent, lazy=False)


def test_a_file_that_changed_since_it_was_loaded_is_refused(session, tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"w": np.ones(4, "float32")}, path)
    session.params.load(path)
    safetensors.numpy.save_file({"w": np.full(4, 2, "float32")}, path, {"a longer": "header"})
    with pytest.raises(WeightsError, match="changed since it was loaded"):
        session.params.by_name(["w"])
    session.params.load(path)
    assert session.params.by_name(["w"])[0].numpy().tolist() == [2] * 4


def test_a_name_in_two_files_needs_an_index(session, tmp_path):
    safetensors.numpy.save_file({"a": np.ones(2)}, tmp_path / "1.safetensors")
    safetensors.numpy.save_file({"a": np.zeros(2), "b": np.zeros(2)}, tmp_path / "2.safetensors")
    with pytest.raises(WeightsError, match=r"'a' is in 1\.safetensors, and again in 2"):
        session.params.load(tmp_path)
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    session.params.load(tmp_path)
    assert_same(session.params.by_name(["a"]), [np.ones(2)])


def test_the_builtin_load_refuses_a_manifest_that_lies(session, tmp_path):
    manifest = dump(tmp_path, {"odd": WEIGHTS["odd"]}) / "tensor-cache.json"
    manifest.write_text(manifest.read_text().replace('"byteOffset": 0', '"byteOffset": 1000000'))
    session.upload(tmp_path, "weights")
    with pytest.raises(WeightsError, match="does not lie within"):
        session.get_function("vm.builtin.tensor_cache.load")("weights", 1, 0)


def write_safetensors(path, tensors, padding=b""):
    """`tensors` has each one's dtype, shape and bytes."""
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = padding + json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    safetensors.deserialize(path.read_bytes())  # the format's own library takes it


def test_a_dtype_that_numpy_lacks_fails_only_its_own_tensor(session, tmp_path):
    tensors = {"fnuz": ("F8_E4M3FNUZ", [1], b"\x40"), "f4": ("F4", [2], b"\0"), "f6": ("F6_E2M3", [4], bytes(3))}
    write_safetensors(tmp_path / "model.safetensors", tensors, padding=b" ")
    session.params.load(tmp_path, lazy=False)
    assert_same(session.params.by_name(["fnuz"]), [np.ones(1, ml_dtypes.float8_e4m3fnuz)])
    with pytest.raises(WeightsError, match="'f4' has the dtype F4"):
        session.params.by_name(["f4"])


def test_a_tvm_cache_with_float8_e4m3(session, tmp_path):
    array = np.arange(4).astype(ml_dtypes.float8_e4m3)
    session.params.load(dump(tmp_path, {"narrow": array}))
    assert_same(session.params.by_name(["narrow"]), [array])
