"""Writes event logs for stories that would take a cluster or a week to happen."""

import math
import random
import socket

import msgspec

from reknit.core.events import LOG_FORMAT, PHASES, Cause, Event, Kind, Outcome, RosterRow, Start, StepRow


class Story:
    def __init__(self, job="a1", now=1_700_000_000.0):
        self.events, self.job, self.now = [], job, now
        self.seq = self.step = self.version = 0
        self.workers = {}
        self.loop = 1
        self.total_steps = None

    def tell(self, kind, message="", **fields):
        self.now += 0.001
        if fields.keys() & {"step", "steps"}:
            fields.setdefault("loop", self.loop)
        self.events.append(Event(kind=kind, time=self.now, message=message, **fields))
        return self.events[-1]

    def decide(self, kind, message="", **fields):
        self.seq += 1
        return self.tell(kind, message, job=self.job, seq=self.seq, **fields)

    def start(self, *, node="n0", pid=1, host=None, process="gone", command=("train.py",), format=LOG_FORMAT):
        host = host or socket.gethostname()
        start = Start(format=format, reknit="0", command=list(command), control="", host=host, process=process)
        self.tell(Kind.JOB_STARTED, start=start, node=node, pid=pid)
        return self

    def launch(self, size, node=lambda worker: "n0"):
        self.loop = 1
        self.decide(Kind.LAUNCHED, f"starting {size} workers", world_size=size)
        self.workers = {worker: (node(worker), "active") for worker in range(size)}
        self.decide(Kind.GROUPED, "training", world_size=size)
        return self.roster()

    def roster(self):
        self.version += 1
        members = [worker for worker, (_, state) in self.workers.items() if state == "active"]
        ranks = {worker: rank for rank, worker in enumerate(members)}
        rows = [
            RosterRow(worker, ranks.get(worker), node, 100 + worker, state, ranks.get(worker) == 0)
            for worker, (node, state) in self.workers.items()
        ]
        self.size = len(members)
        self.tell(Kind.ROSTER, workers=rows, version=self.version, world_size=self.size)
        return self

    def train(self, steps, seconds=0.5, loss=lambda step: 1 / step, metrics=lambda step: {}):
        rows = []
        for _ in range(steps):
            self.step += 1
            self.now += seconds
            rows.append(StepRow(self.step, self.now, seconds, loss(self.step), 32, self.size, 0.1, metrics(self.step)))
        self.tell(Kind.STEPS, steps=rows, total_steps=self.total_steps)
        return self

    def lose(self, worker, message=None, detail=None, seconds=0.6):
        del self.workers[worker]
        message = message or f"worker {worker} was killed by SIGKILL in step {self.step + 1}"
        self.decide(Kind.WORKER_LOST, message, worker=worker, cause=Cause.KILLED, detail=detail)
        self.decide(Kind.GROUPED, "training")
        return self.roster().recover(seconds)

    def add(self, worker, node="n0"):
        self.workers[worker] = (node, "pending")
        self.roster().now += 0.2
        self.workers[worker] = (node, "active")
        self.decide(Kind.WORKER_JOINED, f"worker {worker} joined", worker=worker)
        return self.roster().recover(0.06)

    def recover(self, seconds):
        self.now += seconds * 5 / 6  # The last phase, redo, is the next step.
        phases = dict.fromkeys(PHASES, seconds / len(PHASES))
        self.tell(Kind.RECOVERED, seconds=seconds, phases=phases, step=self.step + 1, version=self.version)
        return self

    def resume(self, step):
        self.step = step
        self.decide(Kind.RESUMED, f"resumed from step {step}", step=step)
        return self

    def release(self):
        self.decide(Kind.RELEASED, f"training is complete after step {self.step}", step=self.step)
        return self

    def next_loop(self, total_steps=None, resume=None):
        self.release()
        self.loop, self.step, self.total_steps = self.loop + 1, 0, total_steps
        if resume:
            self.resume(resume)
        else:
            self.decide(Kind.LOOP_STARTED, f"starting loop {self.loop}", step=0)
        self.decide(Kind.GROUPED, "training", step=self.step)
        return self

    def delay_steps(self):
        """Make the latest batch of steps arrive only now."""
        late = self.events.pop(max(at for at, event in enumerate(self.events) if event.steps))
        self.tell(Kind.STEPS, loop=late.loop, steps=late.steps, total_steps=late.total_steps)
        return self

    def end(self, outcome=Outcome.FINISHED, status=0, message="", detail=None):
        self.tell(Kind.JOB_ENDED, message, outcome=outcome, status=status, detail=detail)
        return self

    def write(self, folder, name="events.jsonl"):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("ab") as log:
            log.write(msgspec.json.Encoder().encode_lines(self.events))
        return folder


def large(workers, steps, faults, batch=10, metrics=lambda step: {}):
    """A long job on nodes of eight workers, each fault followed by a replacement."""
    chance = random.Random(0)
    story = Story().start().launch(workers, lambda worker: f"gpu-{worker // 8}")
    batches = steps // batch
    unlucky = set(chance.sample(range(batches), faults))
    for index in range(batches):
        story.train(batch, 0.5, lambda step: 2 + 8 / math.sqrt(1 + step / 1000) + chance.gauss(0, 0.1), metrics)
        if index in unlucky:
            victim = chance.choice(list(story.workers))
            node = story.workers[victim][0]
            newcomer = max(story.workers) + 1
            story.lose(victim).add(newcomer, node)
    return story.end()
