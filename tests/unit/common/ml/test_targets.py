import re

import pytest
from tvm.target import Target, TargetKind

from fleetrpc.client import ConfigError
from fleetrpc.common.ml import targets


@pytest.mark.parametrize(
    ("entry", "device", "attribute", "value"),
    [
        ("llvm -mcpu=skylake -mattr=+avx2,+fma", "cpu", "mattr", ["+avx2", "+fma"]),
        ("cpu=llvm --num-cores 4 -fast-math", "cpu", "num-cores", 4),
        (' {"kind": "cuda", "arch": "sm_80", "host": "llvm -mcpu=skylake"}', "cuda", "arch", "sm_80"),
        ("nvidia/jetson-nano", "cuda", "arch", "sm_53"),
        ('cpu={"tag": "raspberry-pi/4b-aarch64", "num-cores": 2}', "cpu", "mcpu", "cortex-a72"),
        ("opencl -max_num_threads=128 -model='Mali G52'", "opencl", "model", "Mali G52"),
    ],
)
def test_every_spelling_gives_what_tvm_takes(entry, device, attribute, value):
    parsed = targets.parse_targets([entry])
    assert list(parsed) == [device]
    assert Target(parsed[device]).export()[attribute] == value


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["llvm", "c"], "'llvm' is already the target for cpu"),
        (["cuda=llvm"], "a target for cpu, not for cuda"),
        (["gpu=cuda"], "'gpu' is not a device"),
        (["lvm"], "the kind 'lvm' is unknown"),
        (["acme/board"], "the tag 'acme/board' is unknown"),
        (['{"kind": "llvm", "num-cores": "4"}'], "num-cores must be a whole number"),
        (['{"kind": "llvm", "mattr": "+neon"}'], "mattr must be a list of strings"),
        (["llvm -mcup=x"], "did you mean 'mcpu'"),
        (["llvm -mcpu=a -mcpu=b"], "repeated"),
        (["[1]"], "must be an object"),
        (["{"], "cannot be read"),
        ([""], "unknown"),
    ],
)
def test_a_mistake_names_its_entry(entries, message):
    with pytest.raises(ConfigError, match=f"{re.escape(repr(entries[-1]))}.*{message}"):
        targets.parse_targets(entries)


def test_the_table_of_options_is_tvms():
    names = {str: "str", list: "Array<str>", int: "int", bool: "bool"}
    for kind, (_, options) in targets._KINDS.items():
        ours = {name: names[each] for name, each in {**targets._ANY_KIND, **options}.items()}
        assert ours | {"host": "target.Target"} == dict(TargetKind.options_from_name(kind))
