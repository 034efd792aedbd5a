import numpy as np
import pytest
import torch

import c_kernels
from fleetrpc.client import ConfigError, RemoteTensor, UnsendableError, aio
from lab import TOKEN

NUMBERS = torch.arange(6.0).reshape(2, 3)
TENSORS = {
    "float32": NUMBERS,
    "bfloat16": NUMBERS.bfloat16(),
    "float8": NUMBERS.to(torch.float8_e4m3fn),
    "bool": NUMBERS > 2,
    "parameter": torch.nn.Parameter(NUMBERS),
    "transposed": NUMBERS.bfloat16().T,
    "expanded": torch.ones(1).expand(4),
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
    "empty": torch.empty(0, 2, dtype=torch.bfloat16),
}


def assert_same(copy, tensor):
    assert type(copy) is torch.Tensor
    assert copy.dtype == tensor.dtype
    assert copy.shape == tensor.shape
    assert copy.tolist() == tensor.tolist()


@pytest.mark.parametrize("framework", [None, "torch"])
@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_comes_back_as_it_went(session, name, framework):
    assert_same(session.tensor(TENSORS[name], framework=framework).torch(), TENSORS[name])


@pytest.mark.parametrize("name", TENSORS)
def test_an_argument_arrives_as_a_pytorch_tensor(session, name):
    tensor = TENSORS[name]
    facts = "isinstance(args[0][0], sys.modules['torch'].Tensor), args[0][0].requires_grad"
    assert session.get_function("evaluate")(facts, [tensor]) == (True, tensor.requires_grad)
    assert_same(session.get_function("fleetrpc.echo")(tensor).torch(), tensor)


def test_a_result_stays_on_the_worker(session):
    assert isinstance(session.get_function("scale")(NUMBERS), RemoteTensor)


def test_a_conjugate_view_is_fetched_with_its_true_values(session):
    view = session.get_function("evaluate")("args[0].conj()", torch.tensor([1 + 2j]))
    assert view.numpy().tolist() == [1 - 2j]


@pytest.mark.parametrize("framework", [None, "torch"])
def test_empty_takes_pytorchs_types(session, framework):
    assert session.empty((2, 3), torch.bfloat16, framework=framework).dtype == "bfloat16"


def test_python_and_compiled_functions_share_one_pytorch_tensor(session, tmp_path):
    module = c_kernels.load(session, c_kernels.build(tmp_path / "kernel.so"))
    tensor = session.tensor(np.zeros(3, "float32"), framework="torch")
    module["increment"](tensor)
    module.time_evaluator("increment", number=3)(tensor)
    assert session.get_function("evaluate")("args[0].relu().sum().item()", tensor) == 5
    assert module["address"](tensor) == session.get_function("evaluate")("args[0].data_ptr()", tensor)


def test_a_sparse_tensor_is_refused(session):
    with pytest.raises(UnsendableError, match=r"argument 1 cannot be sent.*to_dense"):
        session.get_function("scale")(NUMBERS.to_sparse())


def test_a_device_that_pytorch_lacks_is_refused(session):
    with pytest.raises(ConfigError, match="PyTorch does not have the device cuda:99"):
        session.tensor(NUMBERS, "cuda:99", framework="torch")


def test_a_worker_without_pytorch_says_so_and_goes_on(lab):
    lab.start_worker(hidden=("torch", "tvm", "tvm_ffi"))
    scale = lab.request().get_function("scale")
    with pytest.raises(ConfigError, match="needs PyTorch"):
        scale(torch.ones(100_000))
    assert scale(2) == 4


def test_warm_sessions_are_forked_and_draw_different_numbers(lab):
    worker = lab.start_worker("w1", "--warm-gpu", hidden=("tvm", "tvm_ffi"))
    draws = set()
    for _ in range(3):
        with lab.request() as session:
            draws.add(session.get_function("evaluate")("sys.modules['torch'].rand(1).item()"))
    assert len(draws) == 3
    assert "--no-fork" not in worker.err


async def test_with_asyncio(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        assert_same(await (await session.tensor(NUMBERS, framework="torch")).torch(), NUMBERS)
