import pytest

from fleetrpc.client import FunctionNotFoundError
from fleetrpc.worker import get_global_func, list_global_func_names, register_global_func, remove_global_func


@pytest.fixture(autouse=True)
def clean():
    yield
    remove_global_func("test.add")


def test_a_duplicate_needs_override():
    register_global_func("test.add", min)
    with pytest.raises(ValueError, match="override=True"):
        register_global_func("test.add", max)
    assert get_global_func("test.add") is min
    register_global_func("test.add", override=True)(max)
    assert get_global_func("test.add") is max


def test_removal():
    register_global_func("test.add", min)
    assert "test.add" in list_global_func_names()
    assert [remove_global_func("test.add"), remove_global_func("test.add")] == [True, False]
    assert get_global_func("test.add", allow_missing=True) is None


def test_a_missing_name_suggests_near_ones():
    register_global_func("test.add", min)
    with pytest.raises(FunctionNotFoundError, match=r"did you mean 'test\.add'"):
        get_global_func("test.ad")


def test_only_callables_are_registered():
    with pytest.raises(TypeError, match="int is not callable"):
        register_global_func("test.add", 3)
