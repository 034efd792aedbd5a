"""What a peer can do beyond release 0.1.0.

Receivers pass over fields that they do not know, so an option that is sent to an older peer would be dropped in
silence. Each peer therefore lists its features, and the other side uses only what is listed. A request that needs a
worker's feature asks for its label, and then matches only workers that have it.
"""

FILE_DETAILS = "file-details"  # streams and archives of files may hold links, modes, times and notes
OBJECT_QUESTIONS = "object-questions"  # the worker has the built-ins `fleetrpc.object.*`
GPU_TIMING = "gpu-timing"  # the worker has the option `clock`, and the built-in `fleetrpc.time_in_turns`
TORCH_TENSORS = "torch-tensors"  # the worker takes PyTorch tensors as values, and the option `framework`
RESTART = "restart"  # the worker can replace a lease's session process
HELD_LEASES = "held-leases"  # the worker, or the tracker, can keep a lease that outlives its client
STREAMS = "streams"  # the worker runs commands and forwards ports on connections of their own
SYNC = "sync"  # the worker has the built-ins `fleetrpc.sync.*`
OWN_CODE = "own-code"  # the worker takes pickles, paths, sets and methods, and can index and iterate objects
ONE_PROGRAM = "one-program"  # the worker keeps one copy of a client's program; the client takes forms in results
SURROUNDINGS = "surroundings"  # the worker takes `inherits` and `then_downloads` in `runcommand`
ORDERED_OUTPUT = "ordered-output"  # the worker says when a call has printed, and takes `flush`; the client wants that
SESSION_ENV = "session-env"  # the worker takes `env` in `start`
TIME_LIMIT = "time-limit"  # the worker ends a lease at the `max_time` of its user's token
WANTED = "wanted"  # the tracker tells a holder which of its devices others wait for
TAGS = "tags"  # the tracker keeps tags on leases and jobs
STORED_FILES = "stored-files"  # the tracker takes a job's inputs as segments, as a client of 0.2.0 sends them
MANIFESTS = "manifests"  # the tracker takes a job's inputs as a manifest; the worker fetches only what its cache lacks
OWN_FOLDERS = "own-folders"  # the worker has the built-ins `fleetrpc.own_folder.*`
LONG_JOBS = "long-jobs"  # the worker or the tracker knows checkpoints, jobs that follow others, and guests in a job
LIMITS = "limits"  # the tracker keeps limits on tokens
TOKEN_EFFECTS = "token-effects"  # the tracker says what a change of a token would end
REPAIR = "repair"  # the tracker lets an admin lease a worker that is out of service
USAGE = "usage"  # the tracker sums up its history by user, key or tag
EXCLUSIONS = "exclusions"  # the tracker understands `NAME!=VALUE` among a request's labels
ENVIRONMENTS = "environments"  # the worker has that extra; or the tracker records environments, and takes a job's
PARTS = "parts"  # the worker or the tracker knows leases of several workers
CONSOLE = "console"  # the worker was given --console; or the tracker passes a job's `console_log` on
POWER = "power"  # the worker was given --power-on and --power-off
ACTIONS = "actions"  # the worker was given --action
SERIAL_CONTROL = "serial-control"  # the worker takes `borrowconsole`, and `is_rfc2217` and `last_bytes` for a console
LISTENING = "listening"  # the worker takes the streams `listen` and `accept`
SFTP = "sftp"  # the worker takes `is_sftp` in `runcommand`
EPHEMERAL = "ephemeral"  # the worker was given --ephemeral; or the tracker forgets such a worker when it leaves
PREPARING_STATE = "preparing-state"  # the client knows that state of a worker

OF_WORKERS = (
    FILE_DETAILS,
    OBJECT_QUESTIONS,
    GPU_TIMING,
    TORCH_TENSORS,
    RESTART,
    HELD_LEASES,
    STREAMS,
    SYNC,
    OWN_CODE,
    ONE_PROGRAM,
    SURROUNDINGS,
    ORDERED_OUTPUT,
    SESSION_ENV,
    TIME_LIMIT,
    MANIFESTS,
    OWN_FOLDERS,
    LONG_JOBS,
    SERIAL_CONTROL,
    PARTS,
    LISTENING,
    SFTP,
)
OF_TRACKERS = (
    HELD_LEASES,
    CONSOLE,
    WANTED,
    TAGS,
    STORED_FILES,
    MANIFESTS,
    LONG_JOBS,
    EXCLUSIONS,
    LIMITS,
    TOKEN_EFFECTS,
    REPAIR,
    USAGE,
    ENVIRONMENTS,
    PARTS,
    EPHEMERAL,
)
# Without which a worker lacks these.
FLAGS = {CONSOLE: "--console", POWER: "--power-on and --power-off", ACTIONS: "--action"}

HEADER = "Fleetrpc-Features"  # lists the features of a caller of the HTTP API, with commas between them
LABEL_PREFIX = "feature."


def label_for(feature: str) -> tuple[str, str]:
    return LABEL_PREFIX + feature, "yes"


def remedy_for(feature: str) -> str:
    """Says what to do about workers that lack a feature."""
    if feature == ENVIRONMENTS:
        return "upgrade them, and install fleetrpc[environments] on them"
    return f"start them with {FLAGS[feature]}" if feature in FLAGS else "upgrade them"
