"""Tuning with TVM. Devices are leased with a token, so that the tracker needs no --tvm-allow."""

from typing import Any

from .leasing.tvm import import_tvm_rpc
from .pool.blocking import Pool
from .tracker import connect_tracker

__all__ = ["create_session", "pool_runner"]


def create_session(rpc_config: Any) -> Any:
    """Lease a TVM session, for `RPCRunner(f_create_session=create_session)`.

    Args:
        rpc_config: The runner's `RPCConfig`, which names the tracker, the key, the priority and the time limit. The
            token comes from the environment or the token file.

    Raises:
        UnreachableError, AuthError, ConfigError: As `connect_tracker` and `Tracker.request_tvm` do.
    """
    with connect_tracker(rpc_config.tracker_host, rpc_config.tracker_port) as tracker:
        return tracker.request_tvm(
            rpc_config.tracker_key,
            priority=rpc_config.session_priority,
            session_timeout=rpc_config.session_timeout_sec,
        )


def pool_runner(pool: Pool, evaluator_config: Any = None) -> Any:
    """Give a runner for MetaSchedule that times each trial as a pool's item, and repeats it if its worker is lost.

    Args:
        pool: Best made with `reuse=True`, and with an `item_timeout` for trials that hang. Close it after the tuning.
        evaluator_config: TVM's `EvaluatorConfig`. By default it is TVM's default.

    Raises:
        ConfigError: TVM is not installed on this host.
    """
    import_tvm_rpc()
    from .pool.tuning import runner_on

    return runner_on(pool, evaluator_config)
