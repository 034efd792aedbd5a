"""TVM sessions, leased with a token, so that the tracker needs no --tvm-allow."""

from typing import Any

from .tracker import connect_tracker

__all__ = ["create_session"]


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
