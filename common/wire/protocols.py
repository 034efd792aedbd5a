"""The name on the wire of every message. A name that has been released is never changed, nor used for anything else."""

from . import control, environments, holding, jobs, lease, parts, relay, streams
from .schema import MessageTable

# Between the tracker and its workers and clients.
TRACKER_PROTOCOL = MessageTable(
    ("hello", control.Hello),
    ("welcome", control.Welcome),
    ("beat", control.Beat),
    ("failure", control.Failure),
    # With workers.
    ("state", control.State),
    ("granted", control.Granted),
    ("timelimit", control.TimeLimit),
    ("decline", control.Decline),
    ("revoke", control.Revoke),
    ("drained", control.Drained),
    ("probe", control.Probe),
    ("offerforrepair", control.OfferForRepair),
    ("notice", control.Notice),
    ("dialback", control.DialBack),
    ("runjob", jobs.RunJob),
    ("sendkept", jobs.SendKept),
    ("reviewkept", jobs.ReviewKept),
    ("hold", holding.Hold),
    ("prolong", holding.Prolong),
    ("invite", holding.Invite),
    ("done", holding.Done),
    ("expel", holding.Expel),
    ("leaseage", holding.LeaseAge),
    ("partsbegun", parts.PartsBegun),
    ("endtogether", parts.EndTogether),
    ("environmentused", environments.EnvironmentUsed),
    # With clients, who also send `decline`.
    ("request", control.Request),
    ("cancel", control.Cancel),
    ("queued", control.Queued),
    ("waiting", control.Waiting),
    ("grant", control.Grant),
    ("askwanted", control.AskWanted),
    ("wanted", control.WantedLeases),
)

# Between a client and a worker's supervisor.
LEASE_PROTOCOL = MessageTable(
    ("preamble", lease.Preamble),
    ("proceed", lease.Proceed),
    ("challenge", lease.Challenge),
    ("answer", lease.Answer),
    ("offer", control.Offer),
    ("welcome", control.Welcome),
    ("beat", control.Beat),
    ("failure", control.Failure),
    ("probe", control.Probe),
    ("start", lease.Start),
    ("started", lease.Started),
    ("output", lease.Output),
    ("flush", lease.Flush),
    ("interrupt", lease.Interrupt),
    ("extend", lease.Extend),
    ("extended", lease.Extended),
    ("release", lease.Release),
    ("ending", lease.Ending),
    ("ended", lease.Ended),
    ("dataended", lease.DataEnded),
    ("restart", lease.Restart),
    ("restarted", lease.Restarted),
    # With the tracker, to open a connection through the relay.
    ("relaychallenge", relay.RelayChallenge),
    ("joinrelay", relay.JoinRelay),
    # Of streams.
    ("runcommand", streams.RunCommand),
    ("connectport", streams.ConnectPort),
    ("listen", streams.Listen),
    ("listening", streams.Listening),
    ("incoming", streams.Incoming),
    ("accept", streams.Accept),
    ("openconsole", streams.OpenConsole),
    ("borrowconsole", streams.BorrowConsole),
    ("switchpower", streams.SwitchPower),
    ("runaction", streams.RunAction),
    ("environment", environments.Environment),
    ("resolved", environments.Resolved),
    ("opened", streams.Opened),
    ("signalcommand", streams.SignalCommand),
    ("resize", streams.Resize),
    ("commandended", streams.CommandEnded),
    ("commandlost", streams.CommandLost),
)


def preamble(channel: str, proof: bytes = b"", *features: str) -> bytes:
    """The first bytes of every connection to a worker."""
    return lease.MAGIC + LEASE_PROTOCOL.framed(lease.Preamble(control.VERSION, channel, proof, list(features)))
