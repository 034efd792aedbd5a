"""A tracker, as a host uses it."""

import functools
import logging
import os
import queue
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from ..common.backports import Self, Unpack
from ..common.errors import ConfigError, NotFoundError
from ..common.net.addresses import LOOPBACK, Address
from ..common.settings.contact import find_contact
from ..common.settings.credentials import login_name
from ..common.wire import tvm
from ..common.wire.control import Offer, Waiting
from ..common.wire.features import HELD_LEASES, TAGS, label_for
from . import jobs
from .job_sets import JobSet
from .jobs import Job, SubmitOptions
from .leasing.acquiring import acquire
from .leasing.claiming import claim_all
from .leasing.holding import ATTACH_SECONDS, Acquisition, Attacher, checked_length, enclosing_lease, make_ready
from .leasing.notice import OnWait, start_telling
from .leasing.request import (
    AcquireOptions,
    LeaseRequest,
    RequestOptions,
    Tags,
    Wanted,
    as_pairs,
    request_for,
    request_for_many,
)
from .leasing.tvm import claim_with_tvm, import_tvm_rpc
from .operations.commands.running import Arguments
from .operations.files.transfers import HostPath
from .pool.blocking import Pool
from .pool.settings import PoolSettings
from .session import Session
from .transport import background
from .transport.api import Api
from .transport.lease_channel import LeaseChannel
from .transport.output import OutputOption
from .transport.tracker_link import TrackerLink

T = TypeVar("T")
log = logging.getLogger("fleetrpc")
Starter = Callable[[LeaseRequest, OnWait | None], Future[T]]


class TrackerBase:
    def __init__(self, link: TrackerLink) -> None:
        self.address = str(link.endpoint.address)
        self._api = Api(link)
        weakref.finalize(self, link.close)

    def __repr__(self) -> str:
        return f"<Tracker at {self.address}>"

    def _acquire(
        self, wrap: Callable[[list[LeaseChannel]], T], lease_request: LeaseRequest, on_wait: OnWait | None = None
    ) -> Future[T]:
        async def open_sessions(offers: list[Offer]) -> T:
            link = self._api.link
            leases = await claim_all(offers, link.endpoint.contact, lease_request.start, lease_request.on_output)
            for lease in leases:
                lease.on_lost = link.give_up
            leases = await make_ready(leases, link, lease_request)
            return wrap(leases)  # on the loop, so that a session whose caller has left is dropped and given back

        return self._api.start(acquire, self._api.link, lease_request, on_wait, open_sessions)

    def _order(self, lease: str, order: str, **body: str) -> None:
        if warning := self._api.call("POST", "leases", lease, order, json=body).get("warning"):
            log.warning("%s", warning)

    def _tag_filter(self, tags: Tags) -> list[str]:
        if tags:
            self._api.link.require(TAGS, "keep tags")
        return as_pairs(tags)

    def _acquisition(self, duration: float, lease_request: LeaseRequest) -> tuple[Acquisition, Starter[str]]:
        seconds = lease_request.duration = checked_length("duration", duration)
        link = self._api.link
        link.require(HELD_LEASES, "hold a lease")
        lease_request.selectors[0].update([label_for(HELD_LEASES)])
        acquisition = Acquisition(link, lease_request, seconds)
        return acquisition, functools.partial(self._api.start, acquire, link, claim=acquisition.claim_and_hold)

    def _attach(
        self, wrap: Callable[[LeaseChannel], T], lease: str | None, output: OutputOption, wait_timeout: float | None
    ) -> Future[T]:
        link = self._api.link
        request = request_for(None, {"output": output, "wait_timeout": wait_timeout})
        attacher = Attacher(link.endpoint.contact, link.user, enclosing_lease() if lease is None else lease, request)

        async def open_session() -> T:
            return wrap(await attacher.attach(link.endpoint))

        return self._api.start(open_session)

    def _acquire_tvm(self, lease_request: LeaseRequest, on_wait: OnWait | None) -> Future[Any]:
        rpc = import_tvm_rpc()
        if lease_request.start.env or lease_request.environment:
            raise ConfigError("TVM's protocol cannot carry `env`, `project`, `packages` or `python`")
        tracker = self._api.link.endpoint.address
        lease_request.selectors[0]["protocol"] = tvm.PROTOCOL
        claim = functools.partial(claim_with_tvm, rpc, tracker=tracker, timeout=lease_request.start.timeout)
        return self._api.start(acquire, self._api.link, lease_request, on_wait, claim)


class Sessions(list[Session]):
    """The sessions of `request_many`, in the order asked for. Leaving its `with` block closes them all."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give all the devices back."""
        for session in self:
            session.close()


def _one_session(leases: list[LeaseChannel]) -> Session:
    return Session(*leases)


class Tracker(TrackerBase):
    """A connection to a tracker, which `connect_tracker` makes. Use it in `with`, or call `close`.

    It works from several threads, and connects again by itself when the tracker restarts. Any method can raise
    UnreachableError if the tracker does not answer, AuthError if the token's role does not allow it, and
    SessionClosedError after `close` or in a forked child.

    Attributes:
        address: The tracker's host and port.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop waiting requests. Sessions go on until they are closed themselves."""
        self._api.link.close()
        if not self._api.is_inherited:
            background.await_end(self._api.link.finished)

    def request(
        self, key: str | None = None, *, on_wait: OnWait | None = None, **options: Unpack[RequestOptions]
    ) -> Session:
        """Wait for a device, and give a session on it.

        Args:
            key: The kind of device. It can be left out with `name`, and otherwise defaults to TVM_TRACKER_KEY.
            on_wait: Called on this thread whenever the request's place in the queue, or its reason, changes. Its
                argument has `position`, `reason` and `detail`. Without it, in a terminal or a notebook, the reason is
                printed once after 3 s.
            name: One particular worker.
            labels: Labels that the worker must have, such as `{"ram": "8g"}`. With `{"ram!": "8g"}` it must not.
            device: A device type that the worker must have a target for, such as "cuda".
            same_host: Take so many matching workers of one host, as one lease that has all their GPUs and CPUs.
            threads: How many threads kernels use.
            env: Variables for the session's process and its commands.
            project: A folder with a uv.lock, a pyproject.toml or a requirements.txt. It is sent, and the session runs
                in an environment with its dependencies, in which its code can be imported.
            packages: Packages for that environment, written as for pip. They can also stand alone.
            python: The version of its Python, such as "3.12". By default it is the project's, or else this host's.
            tags: Names and values of your own, by which the lease can be found in the history.
            priority: Higher goes first. The default is 1.
            force: Also take a worker that is drained or quarantined, to repair it. It needs an admin's token.
            wait_timeout: Seconds to wait for the device. By default there is no limit.
            session_timeout: Seconds that the session may last. By default there is no limit.
            output: True prints what remote code prints. A function is given the stream's name and the text, on a
                thread of its own.

        Raises:
            WaitTimeoutError: No device was granted within `wait_timeout`.
            RefusedError: The token's limits forbid it, or the key has workers and none of them could ever serve it,
                or the environment cannot be made.
            ConfigError: An option has a value that cannot be used.
        """
        return self._wait_for(functools.partial(self._acquire, _one_session), request_for(key, options), on_wait)

    def acquire(
        self,
        key: str | None = None,
        *,
        duration: float,
        on_wait: OnWait | None = None,
        **options: Unpack[AcquireOptions],
    ) -> str:
        """Wait for a device, hold it for a set time whatever becomes of this program, and give the lease's id.

        Args:
            duration: Seconds to hold it. The worker's --max-session-time shortens it, with a warning. More than
                the token's --max-time is refused.
            project, packages, python: As for `request`. The time that their environment takes counts.
            key, on_wait, name, labels, device, same_host, threads, env, tags, priority, force, wait_timeout: As for
                `request`, whose errors it raises too.
        """
        acquisition, start = self._acquisition(duration, request_for(key, options, AcquireOptions))
        try:
            return self._wait_for(start, acquisition.request, on_wait)
        except BaseException:
            background.wait(background.submit(acquisition.give_back()))
            raise

    def attach(
        self, lease: str | None = None, *, output: OutputOption = False, wait_timeout: float | None = ATTACH_SECONDS
    ) -> Session:
        """Give a session in a held lease. Closing it only detaches.

        After a crash of its process or a break in its connection, the call that was running fails and its handles
        are gone, but the session goes on.

        Args:
            lease: Its id. By default it is FLEETRPC_LEASE, which `fleetrpc lease` sets.
            output: As for `request`. It gets what any attachment's calls print.
            wait_timeout: Seconds to wait for a worker or a tracker that is out of touch, now and after a break.

        Raises:
            AuthError: The lease is neither this user's nor shared with them.
            NotFoundError: There is no such lease.
            SessionClosedError, SessionTimeoutError: It has ended. The error is the one that its calls got.
        """
        return background.wait(self._attach(Session, lease, output, wait_timeout))

    def extend(self, lease: str, seconds: float) -> float | None:
        """Add time to a held lease, and return the seconds that remain, or None if there is no limit.

        Args:
            lease: Its id.
            seconds: How many to add.

        Raises:
            LimitError: That would pass the worker's --max-session-time, or the token's --max-time.
            RefusedError: The worker is drained, or the lease is not a held one.
            NotFoundError: There is no such lease, or it has ended.
        """
        body = {"seconds": checked_length("seconds", seconds)}
        return self._api.call("POST", "leases", lease, "extend", json=body)["remaining"]

    def share(self, lease: str, user: str) -> None:
        """Let another user attach to a held lease. They cannot extend, share or release it.

        Args:
            lease: Its id.
            user: The name of their token.

        Raises:
            NotFoundError: There is no such lease, or it has ended.
        """
        self._order(lease, "share", user=user)

    def release(self, lease: str) -> None:
        """Give the held lease with this id back, now or, if its worker is out of touch, when that returns.

        Raises:
            NotFoundError: There is no such lease, or it has ended.
        """
        self._order(lease, "release", user=self._api.link.user)

    def request_many(
        self, wanted: Wanted, count: int = 1, *, on_wait: OnWait | None = None, **options: Unpack[RequestOptions]
    ) -> Sessions:
        """Wait for several devices, which are granted all together or not at all.

        Args:
            wanted: A key, or a list in which each item is a key or a dict of labels: `["phone", {"key": "gpu"}]`.
            count: How many times `wanted` is wanted.
            on_wait, options: As for `request`, whose errors it raises too.
        """
        start = functools.partial(self._acquire, lambda leases: Sessions(map(Session, leases)))
        return self._wait_for(start, request_for_many(wanted, count, options), on_wait)

    def pool(
        self,
        key: str | None = None,
        *,
        retries: int = 2,
        max_workers: int | None = None,
        reuse: bool = False,
        initializer: Callable[[Session], object] | None = None,
        item_timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> Pool:
        """Make a pool, which runs each of its items with a session, on every matching device.

        Args:
            key, options: As for `request`. Its errors become those of the items.
            retries: How often an item runs again after it has lost its worker.
            max_workers: The most devices to hold at once. By default there is no limit.
            reuse: Keep each session for further items. By default every item has a lease of its own.
            initializer: Called with the session, before the first item in each process.
            item_timeout: Seconds after which an item fails with SessionTimeoutError, and its process is replaced.

        Raises:
            ConfigError: `retries` is below 0, or `max_workers` below 1.
        """
        settings = PoolSettings(request_for(key, options), retries, max_workers, reuse, initializer, item_timeout)
        return Pool(functools.partial(self._acquire, _one_session), self._api.link, settings)

    def request_and_run(
        self, key: str | None, func: Callable[[Session], T], *, max_retry: int = 2, **options: Unpack[RequestOptions]
    ) -> T:
        """Call `func` with a session, give the device back, and return its result.

        Args:
            key, options: As for `request`.
            func: Takes the session. What it raises is raised here.
            max_retry: How often it runs again after it has lost its worker.

        Raises:
            WorkerLostError: The worker was lost each time.
        """
        with self.pool(key, retries=max_retry, **options) as pool:
            return pool.submit(func).result()

    def submit(self, key: str | None, args: Arguments, **options: Unpack[SubmitOptions]) -> Job:
        """Store a command and its inputs at the tracker, which has it run when its turn comes.

        Args:
            key, name, labels, device, same_host, threads, tags, priority, force, wait_timeout: As for `request`.
            project, packages, python: The same. The job fails if their environment cannot be made.
            args: The program and its arguments. No shell reads them.
            upload: Paths, or pairs of a path or bytes and a target name.
            exclude, follow_links, fleetignore, cache: As for `Session.upload`.
            download: Patterns for the files to keep as the job's outputs.
            console_log: Run it on a worker with a console, and add `console.log` to its outputs.
            env: Variables for the command.
            timeout: Seconds after which the command gets SIGTERM.
            retries: How often it runs again after it has lost its worker. The default is 2.
            checkpoint: A folder of the job's that is saved to the tracker, and put back before each attempt.
            checkpoint_every: Seconds between its saves. The default is 300.
            after: Jobs, or their ids, that must succeed first. It gets their outputs among its inputs.
            id: The job's id. Submitting the same job under it again gives the job that exists.

        Raises:
            PathError: An upload is missing, or has a link that leads out of it.
            LimitError: The inputs are too large, or the tracker has no room.
            RefusedError: Another job has this `id`.
        """
        return self.job(jobs.submit(self._api, key, args, options))

    def job(self, id: str) -> Job:
        """The job with this id. If there is none, its methods raise NotFoundError."""
        return Job(self._api, id, self)

    def job_set(self, ids: Iterable[str] = (), *, tags: Tags = None, user: str | None = None) -> JobSet:
        """The jobs with these `ids`, and those that have all these `tags`, to wait for, fetch or cancel together.

        Args:
            user: Only this user's jobs are found by their tags. By default it is the caller; "" means anyone.

        Raises:
            NotFoundError: No job has those tags.
        """
        whose = self._api.link.known_as if user is None else user
        tagged = [each["id"] for each in Tracker.jobs(self, tags=tags, user=whose)] if tags else []
        if tags and not tagged:
            raise NotFoundError(f"no job{f' of {whose}' if whose else ''} has {' and '.join(as_pairs(tags))}")
        return JobSet(Job(self._api, each, self) for each in dict.fromkeys([*ids, *reversed(tagged)]))

    def jobs(
        self,
        *,
        user: str | None = None,
        key: str | None = None,
        state: str | None = None,
        tags: Tags = None,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """List jobs, newest first, each as `Job.info` gives it.

        Args:
            user, key, state, tags: Only jobs of this user, for this key, in this state, or with all these tags.
            limit: The most to give. By default all are given.

        Raises:
            ConfigError: There is no such state.
        """
        return self._api.listing(
            "jobs", {"user": user, "key": key, "state": state, "tag": self._tag_filter(tags)}, limit
        )

    def workers(
        self, key: str | None = None, *, state: str | None = None, labels: Mapping[str, object] | None = None
    ) -> list[dict[str, Any]]:
        """List workers by name, each as a dict with its `name`, `key`, `state`, `reason`, `lease` and more.

        Args:
            key, state, labels: Only workers with this key, in this state, or with all these labels.

        Raises:
            ConfigError: There is no such state.
        """
        self._api.link.require_for([dict.fromkeys(labels or (), "")], None)
        return self._api.listing("workers", {"key": key, "state": state, "label": as_pairs(labels)})

    def request_tvm(self, key: str | None = None, **options: Unpack[RequestOptions]) -> Any:
        """Wait for a device, and give TVM's own `tvm.rpc.RPCSession`. The lease ends when that is dropped.

        Args:
            key, options: As for `request`, whose errors it raises too.

        Raises:
            ConfigError: TVM is not installed on this host.
        """
        return self._wait_for(self._acquire_tvm, request_for(key, options), None)

    def summary(self) -> dict[str, Any]:
        """The counts of workers for each of the `keys`, and the first 100 `workers` and waiting `requests`."""
        return self._api.call("GET", "summary")

    def leases(
        self,
        *,
        key: str | None = None,
        worker: str | None = None,
        user: str | None = None,
        state: str | None = None,
        tags: Tags = None,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """List current and past leases, newest first, each as a dict with its `id`, `user`, `outcome` and more.

        Args:
            key, worker, user, tags: Only leases for this key, on this worker, of this user, or with all these tags.
            state: Only those that are "current", "held", "past" or "failed".
            limit: The most to give. By default all are given.
        """
        return self._api.listing(
            "leases", {"key": key, "worker": worker, "user": user, "state": state, "tag": self._tag_filter(tags)}, limit
        )

    def drain(self, worker: str, reason: str = "", deadline: float | None = None) -> None:
        """Give a worker no new leases, until `resume`. It needs an admin's token.

        Args:
            worker: Its name.
            reason: Shown in the status.
            deadline: Seconds after which its current lease is revoked. By default that lease may finish.

        Raises:
            NotFoundError: There is no such worker.
        """
        self._api.call("POST", "workers", worker, "drain", json={"reason": reason, "deadline": deadline})

    def resume(self, worker: str) -> None:
        """Put the drained worker of this name back in service. Raises NotFoundError if there is none."""
        self._api.call("POST", "workers", worker, "resume")

    def forget(self, worker: str) -> None:
        """Remove the offline worker of this name from the tracker's list.

        Raises:
            NotFoundError: There is no such worker.
            RefusedError: It is online.
        """
        self._api.call("DELETE", "workers", worker)

    def revoke(self, lease: str, reason: str = "") -> None:
        """End a lease now or, if its worker is out of touch, when that returns. Users can end only their own.

        Args:
            lease: Its id.
            reason: Told to its holder.

        Raises:
            NotFoundError: There is no such current lease.
            RefusedError: It is on a server of TVM's, whose sessions the tracker cannot end.
        """
        self._order(lease, "revoke", reason=reason)

    def _wait_for(self, start: Starter[T], lease_request: LeaseRequest, on_wait: OnWait | None) -> T:
        notices = queue.SimpleQueue[tuple[OnWait, Waiting] | None]()
        future = start_telling(
            functools.partial(start, lease_request), on_wait, lambda tell, place: notices.put((tell, place))
        )
        future.add_done_callback(lambda _: notices.put(None))
        try:
            while notice := notices.get():
                tell, place = notice
                tell(place)
            return background.wait(future)
        finally:
            future.cancel()


def connect_tracker(
    url: str | tuple[str, int] | None = None,
    port: int | None = None,
    *,
    token: str | None = None,
    user: str | None = None,
    tls_ca: HostPath | None = None,
) -> Tracker:
    """Connect to a tracker.

    Args:
        url: `host:port`, a URL, a host, or a pair of host and port. By default it comes from FLEETRPC_TRACKER, or
            from what `fleetrpc login` saved.
        port: The port, if `url` is only a host.
        token: By default it comes from FLEETRPC_TOKEN, the saved login, or the token file.
        user: The name in the queue, for holders of the tracker's own token. By default it is the login name.
        tls_ca: A file with the authority that signed the tracker's certificate.

    Raises:
        UnreachableError: No tracker answers there.
        AuthError: There is no token, it is refused, or the tracker's certificate is not trusted.
        ConfigError: The address cannot be read.
    """
    tracker = background.wait(background.submit(open_tracker(Tracker, url, port, token, user, tls_ca)))
    warn_if_ignored(user, tracker)
    return tracker


def warn_if_ignored(user: str | None, tracker: TrackerBase) -> None:
    known_as = tracker._api.link.known_as  # pyright: ignore[reportPrivateUsage]
    if user and known_as not in (None, user):
        warnings.warn(f"user={user!r} is ignored: the token is named, so its user is {known_as!r}", stacklevel=3)


async def open_tracker(
    kind: Callable[[TrackerLink], T],
    url: str | tuple[str, int] | None,
    port: int | None,
    token: str | None,
    user: str | None,
    tls_ca: HostPath | None,
) -> T:
    if isinstance(url, tuple):
        url, port = url
    if port is not None:
        url = str(Address(url or LOOPBACK, int(port)))
    contact = find_contact(url, token, os.fspath(tls_ca) if tls_ca else None)
    return kind(await TrackerLink.open(contact, user or login_name()))
