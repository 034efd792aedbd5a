"""Faults to put into the product on purpose, which the simulator must catch. Each replaces one piece of source."""

import importlib.machinery
from typing import NamedTuple


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    promise: str  # words of the one that it breaks


FAULTS = {
    "an-ending-waits-for-a-hook": Fault(
        "worker/supervisor/lease/machine.py",
        "(_A.CANCEL, _A.STOP_PROCESSES)",
        "(_A.STOP_PROCESSES,)",
        "every request is served",
    ),
    "programs-are-not-swept": Fault(
        "worker/supervisor/process/session_process.py",
        "return await self.sweep(gently=gently) if is_used else []",
        "return await self.sweep(gently=gently) if is_used and gently else []",
        "two holders",
    ),
    "a-forgotten-lease-comes-back": Fault(
        "tracker/leases/rules.py",
        "effects.append(self._keep(StandingOrder(LOSE,",
        "str((StandingOrder(LOSE,",
        "lives again",
    ),
    "the-time-limit-is-not-sent": Fault(
        "tracker/leases/rules.py", "*limit, Granted(", "Granted(", "no limit is passed"
    ),
    "a-lease-out-of-touch-is-not-counted": Fault(
        "tracker/leases/standing.py", "WORKER_LEFT): _S.UNCONFIRMED", "WORKER_LEFT): _S.OVERDUE", "no limit is passed"
    ),
    "a-drain-is-not-stored": Fault(
        "tracker/storage/worker_store.py",
        "drain = worker.drain and json.dumps(to_plain(worker.drain))",
        "drain = None",
        "order is lost",
    ),
    "a-stopped-command-reports-its-code": Fault(
        "worker/supervisor/streams/command.py",
        "    elif lease.cause:  # which",
        "    elif False:  #",
        "cut short",
    ),
    "a-stop-deletes-a-held-folder": Fault(
        "worker/supervisor/device.py", "        if not self.machine.lease:\n", "        if True:\n", "true end"
    ),
    "a-power-cycle-ends-with-its-lease": Fault(
        "worker/supervisor/board/hooks.py",
        "asyncio.shield(self.start(work))",
        "self.start(work)",
        "every device is offered",
    ),
    "an-idle-tracker-stores-no-time": Fault(
        "tracker/server.py", "max(settings.heartbeat, _LEAST_CLOCK_SECONDS)", "86400", "history agrees"
    ),
    "a-part-is-not-kept-on-disk": Fault(
        "worker/supervisor/actions/serving.py", "await device.lease_file.write(trial.saved(now))", "pass", "true end"
    ),
    "a-lead-does-not-wait-for-its-parts": Fault(
        "worker/supervisor/actions/serving.py", "await attachments.parts_begun.wait()", "pass", "together"
    ),
    "a-part-is-freed-without-proof": Fault(
        "tracker/leases/parts.py", "unless_running=process", "unless_running=None", "two holders"
    ),
    "several-are-not-gathered": Fault(
        "tracker/scheduling/scheduler.py", "machines.get(self._reserved_machine, [])", "[]", "starve"
    ),
    "a-checkpoint-is-not-put-back": Fault(
        "tracker/jobs/dispatcher.py", "bool(job.checkpoint), True", "False, True", "never goes backwards"
    ),
    "a-job-does-not-wait-for-all": Fault(
        "tracker/jobs/rules.py", "if len(ends) < len(earlier):", "if not ends:", "never starts before"
    ),
}


def plant(name):
    """Call it before the product is imported."""
    fault = FAULTS[name]
    get_code = importlib.machinery.SourceFileLoader.get_code

    def get_faulty_code(loader, module):
        if not loader.path.endswith(f"/{fault.file}"):
            return get_code(loader, module)
        source = loader.get_source(module)
        assert source.count(fault.right) == 1, f"{fault.file} has changed; plant {name} anew"
        return compile(source.replace(fault.right, fault.wrong), loader.path, "exec")

    importlib.machinery.SourceFileLoader.get_code = get_faulty_code
