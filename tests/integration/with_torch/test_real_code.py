"""Ordinary code of real libraries gives the same answers on a device as it gives here."""

import ssl

import dask
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lab import WITHOUT_TVM

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:tests")


@pytest.fixture(scope="module")
def hidden():
    return WITHOUT_TVM


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)


def train(net, optimizer, scheduler, loader):
    torch.manual_seed(1)
    losses = []
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(net(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        scheduler.step()
    return losses, optimizer.param_groups[0]["lr"], net.state_dict()


def training(**of_loader):
    torch.manual_seed(0)
    net, x = Net(), torch.randn(32, 3)
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    data = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
    loader = torch.utils.data.DataLoader(data, 8, shuffle=True, **of_loader)
    return net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), loader


@pytest.mark.parametrize("workers", [0, 1])
def test_a_training_loop(session, workers):
    losses, rate, state = session.remote(train)(*training(num_workers=workers))
    expected = train(*training(num_workers=workers))
    assert (losses, rate) == expected[:2]
    assert sum(losses[-4:]) < sum(losses[:4])
    np.testing.assert_equal(dict(session.get(state)), {name: each.numpy() for name, each in expected[2].items()})


SPAWNING = """
import torch
from fleetrpc.client import connect_tracker
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, place): return place * place
def work():
    torch.save(Squares(), "data.pt")
    data = torch.load("data.pt", weights_only=False)
    return [int(each) for each in torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="spawn")]
print(connect_tracker().request("board").remote(work)())
"""


def test_a_scripts_class_is_saved_and_given_to_a_loader_that_spawns(shared_lab):
    host = shared_lab.python(SPAWNING)
    assert host.wait() == 0, host.err
    assert host.out == "[0, 1, 4]\n"


def test_changes_on_the_host_leave_what_the_device_has_trained(session):
    def steps(send):
        net, optimizer, scheduler, loader = training()
        fit, loss = (
            send(lambda: train(net, optimizer, scheduler, loader)[0]),
            send(lambda: net(torch.ones(2, 3)).sum().item()),
        )
        seen = [fit()]
        net.eval()
        seen.append(loss())
        net.train().layers[0].requires_grad_(False)
        optimizer.param_groups[0]["lr"] = 0.001
        return [*seen, fit()]

    assert steps(session.remote) == steps(lambda function: function)


def test_a_parameters_hooks_travel_with_it(session):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.register_hook(lambda gradient: 0 * gradient)
    assert session.remote(lambda weight: weight.sum().backward() or weight.grad.item())(weight) == 0


def test_gradients_travel_with_their_parameters(session):
    net = Net()
    net(torch.randn(4, 3)).sum().backward()
    total = lambda net: sum(each.grad.abs().sum().item() for each in net.parameters())  # noqa: E731
    assert session.remote(total)(net) == total(net)


HUGGING_FACE = """
import copy, torch
from transformers import AutoModel, AutoTokenizer
from fleetrpc.client import connect_tracker
name = "sentence-transformers/all-MiniLM-L6-v2"
batch = AutoTokenizer.from_pretrained(name)(["a lab of boards"], return_tensors="pt")
local = AutoModel.from_pretrained(name)
session = connect_tracker().request("board")
model = session.remote(copy.copy)(local)
output = model(**batch)
assert isinstance(output, dict)
assert model.dtype == torch.float32 == output.last_hidden_state.dtype
assert model.dtype != torch.float16
torch.testing.assert_close(output.last_hidden_state.torch(), local(**batch).last_hidden_state)
print(session.get(output).pooler_output.shape)
"""


def test_a_hugging_face_models_outputs(shared_lab):
    host = shared_lab.python(HUGGING_FACE, env={"SSL_CERT_FILE": ssl.get_default_verify_paths().cafile or ""})
    assert host.wait() == 0, host.err
    assert host.out == "(1, 384)\n"


def test_arithmetic_on_tensors(session):
    x = session.tensor(torch.tensor([1.0, 2]), framework="torch")
    assert float((2 * x + 1).sum()) == 8
    assert x.max(0).values > 1


def frame():
    columns = {
        "team": pd.Categorical(["a", "b", "a"]),
        "day": pd.date_range("2030-01-01", periods=3, tz="Europe/Oslo"),
        "score": [1.5, np.nan, 3],
        "count": pd.array([1, None, 3], "Int64"),
        "name": ["x", None, "z"],
        "mixed": [1, "two", pd.Timestamp("2030-01-01")],
        "month": pd.period_range("2030-01", periods=3, freq="M"),
        "band": pd.cut([1, 5, 9], 2),
        "wait": pd.to_timedelta([1, 2, None], "s"),
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize(
    "work",
    [
        lambda data: data,
        lambda data: data.groupby(["team", "band"], observed=False).agg({"score": ["mean", "max"], "count": "sum"}),
        lambda data: data.set_index("day")[["score"]].resample("2D").sum(),
        lambda data: data.iloc[:0],
        lambda data: data.dtypes.to_frame(),
        lambda data: data[["name", "name"]],
    ],
)
def test_a_frame_is_fetched_whole(session, work):
    pd.testing.assert_frame_equal(session.get(session.remote(work)(frame())), work(frame()))


def test_a_series_is_fetched_whole(session):
    work = lambda data: data.groupby("team", observed=True)["score"].mean()  # noqa: E731
    pd.testing.assert_series_equal(session.get(session.remote(work)(frame())), work(frame()))


def test_a_scikit_learn_fit(session):
    x, y = make_classification(random_state=0)
    model = make_pipeline(StandardScaler(), LogisticRegression())
    fitted = session.remote(lambda model: model.fit(x, y))(model)
    np.testing.assert_array_equal(fitted.predict_proba(x), model.fit(x, y).predict_proba(x))


def test_dask_runs_on_a_pools_executor(shared_lab):
    parts = [dask.delayed(frame)().score.sum() * each for each in range(3)]
    with shared_lab.client.pool("board", reuse=True) as pool:
        assert dask.delayed(sum)(parts).compute(scheduler=pool.executor()) == 13.5


@pytest.mark.parametrize(("preload", "kinds"), [("import torch", 2), ("import torch; torch.manual_seed(1)", 1)])
def test_each_lease_is_seeded_afresh_unless_the_preload_chose_a_seed(lab, preload, kinds):
    (lab.folder / "imports.py").write_text(preload)
    lab.start_worker("w1", "--preload", "imports.py")
    with lab.client.pool("board") as pool:
        draws = pool.executor().map(lambda _: torch.rand(1).item(), range(2))
        assert len(set(draws)) == kinds
