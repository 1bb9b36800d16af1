"""What a soak will submit and break, drawn from its seed. The steps are those of soak_job.cc."""

import dataclasses
import random

MIB = 1 << 20
HOST_MEMORY = 512 * MIB
GPU_MEMORY = 8 << 30
UNDECLARED = {"device": "cpu", "stop_grace": 0.3}
SMALL = UNDECLARED | {"memory": 24 * MIB}
FAULTS = (
    "kill server",
    "stop server",
    "kill warden",
    "kill supervisor",
    "kill worker",
    "kill spare",
    "kill probe",
    "freeze worker",
    "kill job",
    "cut client",
    "fill disk",
    "hog host",
    "hog gpu",
    "suspend job",
    "preempt",
)


@dataclasses.dataclass
class Job:
    kind: str
    steps: str
    # As the Python client takes them.
    options: dict
    # It waits for the job that was submitted before it.
    chained: bool = False
    cancel_after: float | None = None
    force: bool = False
    # "run" submits it with the CLI, and "logs" has the CLI follow it.
    client: str | None = None
    # Once it has ended, it is resumed with these steps.
    then: str | None = None


@dataclasses.dataclass
class Fault:
    kind: str
    seconds: float
    # Picks the victim.
    seed: int


def _plain(dice):
    return f"print=3 sleep={dice.randrange(400)} print=2 result", SMALL


def _undeclared(dice):
    return f"host={dice.randrange(1, 24)} print=2 sleep={dice.randrange(300)}", UNDECLARED


def _growing(dice):
    # Most are small, so the large ones pass what was learned from them.
    steps = ["host=24 print=1 sleep=40"] * dice.choice([1, 1, 2, 4, 11])
    return " ".join(["save", *steps, "sleep=300"]), UNDECLARED


def _runaway(_):
    return "print=1 host=96 hang", SMALL


def _crashing(dice):
    return f"print=5 sleep={dice.randrange(200)} {dice.choice(['1@', ''])}crash print=1", SMALL


def _checkpointing(_):
    return "print=1 sleep=100 save 1@crash sleep=100 save 2@crash result", SMALL


def _overwriting(dice):
    steps = f"settings best sleep={dice.randrange(200)} 1@crash settings print=1"
    return steps, SMALL | {"upload": True} if dice.random() < 0.3 else SMALL


def _stranded(dice):
    return f"save print=1 save {dice.choice(['exit=1', 'crash', 'hang'])}", SMALL | {"timeout": 2}


def _failing(dice):
    return f"print=2 exit={dice.randrange(1, 4)}", SMALL


def _hanging(dice):
    limit = {dice.choice(["hang_timeout", "timeout"]): 1}
    return "print=1 daemon 1@hang" if "timeout" in limit else "print=1 1@hang", SMALL | limit


def _daemonising(dice):
    return (
        f"daemon print=1 sleep={dice.randrange(600)} daemon {dice.choice(['1@crash', ''])}",
        SMALL,
    )


def _chatty(dice):
    return " ".join([f"print={dice.randrange(2500)} sleep=60"] * 12), SMALL


def _endless(dice):
    return f"{dice.choice(['deaf', 'daemon'])} print=4 hang", SMALL


def _gpu_declared(dice):
    device, cap = dice.choice(["cuda", "hip"]), dice.choice([1024, 2048, 5120])
    size = dice.choice([cap // 2, cap // 2, cap - 512, cap + 512])
    steps = (
        f"{device}={size // 2} print=1 sleep={dice.randrange(500)} {device}={size // 2} sleep=99"
    )
    return steps, SMALL | {"device": device, "gpu_memory": cap * MIB}


def _gpu_growing(dice):
    device = dice.choice(["cuda", "hip"])
    steps = [f"{device}=600 print=1 sleep=60"] * dice.choice([1, 1, 2, 4, 9])
    return " ".join([*steps, "sleep=200", "result"]), SMALL | {"device": device}


_WEIGHTS = {
    _plain: 8,
    _undeclared: 4,
    _growing: 2,
    _runaway: 1,
    _crashing: 2,
    _checkpointing: 2,
    _overwriting: 3,
    _stranded: 2,
    _failing: 1,
    _hanging: 1,
    _daemonising: 3,
    _chatty: 2,
    _endless: 1,
    _gpu_declared: 4,
    _gpu_growing: 3,
}


def _deal(dice, deck):
    """Every card once before any comes again, so that a short run has all kinds too."""
    while True:
        yield from dice.sample(deck, len(deck))


def prey():
    """For a fault that finds nothing to hit."""
    return Job("prey", "print=1 sleep=1500 print=1", SMALL, client="logs")


def rivals():
    """A preemptible job and an urgent one, which do not fit the NVIDIA card together."""
    options = SMALL | {"device": "cuda", "gpu_memory": 5120 * MIB}
    # It holds little, so that its parked memory fits the small host. A park that hangs holds it
    # in its second allocation, and it must not end from there before it can be requeued.
    steps = "cuda=8 print=1 " + "sleep=100 " * 30 + "cuda=8 print=1 " + "sleep=100 " * 10 + "result"
    return (
        Job("yielding", steps, options | {"preemptible": True, "priority": 1}),
        Job("urgent", "cuda=4500 print=1 sleep=200", options | {"priority": 2}),
    )


def make_plan(seed, jobs, jobs_for_each_fault=3):
    dice = random.Random(seed)
    makers = _deal(dice, [make for make, weight in _WEIGHTS.items() for _ in range(weight)])
    faults = _deal(dice, FAULTS)
    for number in range(1, jobs + 1):
        make = next(makers)
        job = Job(make.__name__.removeprefix("_"), *make(dice), force=dice.random() < 0.3)
        if make is _endless or dice.random() < 0.06:
            job.cancel_after = dice.uniform(0, 1.5)
        elif make is _chatty or (make not in (_overwriting, _stranded) and dice.random() < 0.12):
            job.client = dice.choice(["run", "logs"])
        job.then = "save 1@crash result" if make is _stranded else None
        job.chained = job.client != "run" and dice.random() < 0.15
        if job.client == "run" and dice.random() < 0.5:
            job.options = job.options | {"upload": True}
        yield job
        if number % jobs_for_each_fault == 0:
            # A long run has time for a few that outlast the server's patience with a worker.
            long = number > 100 and dice.random() < 0.05
            yield Fault(next(faults), 6 if long else dice.uniform(0.2, 1.5), dice.getrandbits(32))
