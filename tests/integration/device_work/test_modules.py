import tarfile

import pytest

import c_kernels
import tvm_peers
from fleetrpc.client import FunctionNotFoundError, ModuleError, RemoteError


def test_python_source_and_edits_under_one_name(session):
    for version in 1, 2:
        session.upload(f"VALUE = {version}".encode(), "helper.py")
        session.upload(b"import helper\ndef value(plus=0): return helper.VALUE + plus", "main.py")
        assert session.load_module("main.py")["value"](plus=10) == version + 10
        assert session.load_module(source=f"  def cell():\n    return {version}").get_function("cell")() == version
        session.load_module(source=f"import fleetrpc.worker as w; w.register_global_func('mine', lambda: {version})")
        assert session.get_function("mine")() == version
    with pytest.raises(FunctionNotFoundError, match="did you mean 'value'"):
        session.load_module("main.py")["valeu"]
    with pytest.raises(RemoteError, match="SyntaxError"):
        session.load_module(source="def")


@pytest.mark.parametrize("name", ["kernel.so", "kernel.o", "kernel.tar"])
def test_a_new_build_under_an_old_name_runs_the_new_code(session, tmp_path, name):
    modules = []
    for version in 1, 2:
        built = c_kernels.build(tmp_path / name.replace(".tar", ".o"), version=version)
        if name.endswith(".tar"):
            with tarfile.open(tmp_path / name, "w:gz") as archive:
                archive.add(built, "../lib0.o")
        modules.append(c_kernels.load(session, tmp_path / name))
    assert [module["version"]() for module in modules] == [1, 2]


def test_each_failure_has_its_own_message_and_the_session_lives(session, tmp_path):
    good = c_kernels.build(tmp_path / "good.so").read_bytes()
    c_kernels.build(tmp_path / "libgone.so", "int gone;")
    needy = c_kernels.build(
        tmp_path / "needy.so", "extern int gone; int f() { return gone; }", f"-L{tmp_path}", "-lgone"
    )
    cases = [
        (good[:18] + (243).to_bytes(2, "little") + good[20:], "wrong architecture: RISC-V"),
        (needy.read_bytes(), "dependency that is missing on the worker: libgone.so"),
        (b"", "bad.so is empty"),
        (b"text" * 100, "bad.so cannot be loaded"),
    ]
    for content, message in cases:
        session.upload(content, "bad.so")
        with pytest.raises(ModuleError, match=f"worker w1: .*{message}"):
            session.load_module("bad.so")
    with pytest.raises(ModuleError, match="upload it first"):
        session.load_module("absent.so")
    assert c_kernels.load(session, tmp_path / "good.so")["version"]() == 1


def test_a_missing_runtime_is_named(lab, tmp_path):
    lab.start_worker("ffi-only", hidden=["tvm"])
    lab.start_worker("bare", hidden=["tvm", "tvm_ffi", "numpy"])
    tvm_peers.add_one(parallel=True).export_library(tmp_path / "parallel.so")
    ffi_only, bare = lab.request(name="ffi-only"), lab.request(name="bare")
    with pytest.raises(ModuleError, match="install apache-tvm there"):
        c_kernels.load(ffi_only, tmp_path / "parallel.so")
    with pytest.raises(ModuleError, match="install apache-tvm-ffi there"):
        c_kernels.load(bare, c_kernels.build(tmp_path / "plain.so"))
    timing = c_kernels.load(ffi_only, tmp_path / "plain.so").time_evaluator("increment")(ffi_only.tensor([0.0]))
    assert (timing.loop, timing.mean > 0) == ("python", True)
    assert bare.time_evaluator("scale", cache_flush_bytes=1000)(1).mean > 0


def test_a_cut_off_library_is_refused(session, tmp_path):
    session.upload(c_kernels.build(tmp_path / "k.so").read_bytes()[:5000], "cut.so")
    with pytest.raises(ModuleError, match="cut off: it has 5000 of"):
        session.load_module("cut.so")
