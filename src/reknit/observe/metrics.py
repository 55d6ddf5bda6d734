"""The job's figures over HTTP, for Prometheus."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from reknit.core.events import STEP_PARTS, Cause, Event, Kind, StepRow
from reknit.core.membership import WorkerState
from reknit.errors import UsageError
from reknit.observe.state import JobState

if TYPE_CHECKING:
    from prometheus_client import Metric

_STEP_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OF_EACH_WORKER = (
    ("share", "Each member's micro-batches in a step.", "share"),
    ("pace_seconds", "The time that each member takes to load and compute a micro-batch.", "pace"),
    ("slow", "1 for a member that has stayed much slower than the typical one.", "is_slow"),
)


class MetricsServer:
    """Serves `/metrics` from a background thread until it is closed."""

    def __init__(self, host: str, port: int) -> None:
        try:
            import prometheus_client as prometheus
        except ImportError:
            raise UsageError("--metrics-port needs prometheus_client: pip install 'reknit[metrics]'") from None
        registry = prometheus.CollectorRegistry()

        def gauge(name: str, meaning: str, read: Callable[[], float | None]) -> None:
            metric = prometheus.Gauge(f"reknit_{name}", meaning, registry=registry)
            metric.set_function(lambda: math.nan if (value := read()) is None else value)

        def of_last_step(field: str) -> Callable[[], float | None]:
            return lambda: getattr(self._last, field, None)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"reknit_{name}", meaning, labels, registry=registry)

        self._state = state = JobState()
        self._last: StepRow | None = None
        """Unlike `state.last`, this is kept across a resume, and from one loop to the next."""
        self._recorded: dict[str, float | None] = {}
        """The metrics as of `_last`. It is replaced and never changed, because the server's thread reads it."""
        registry.register(self)
        gauge("loop", "The call of job.steps that the job is in, from 1.", lambda: state.loop)
        gauge("step", "The newest committed step of the loop.", lambda: state.step)
        gauge("planned_steps", "The steps in the whole loop.", lambda: state.total_steps)
        gauge("last_step_timestamp_seconds", "When the newest step was committed.", of_last_step("time"))
        began, meaning = time.time(), "Since the newest step, or since this node started if it has seen none."
        gauge("seconds_without_step", meaning, lambda: time.time() - getattr(self._last, "time", began))
        gauge("loss", "The loss of the newest step.", of_last_step("loss"))
        gauge("learning_rate", "The learning rate of the newest step.", of_last_step("learning_rate"))
        gauge("world_size", "The number of members.", lambda: state.world_size)
        gauge("membership_version", "Rises whenever a member comes or goes.", lambda: state.version)
        meaning = "The step of the newest checkpoint that this node published."
        gauge("checkpoint_step", meaning, lambda: state.checkpoint.step if state.checkpoint else None)
        gauge("checkpoint_loop", "The loop of that checkpoint.", lambda: getattr(state.checkpoint, "loop", None))
        self._workers = prometheus.Gauge("reknit_workers", "Workers, by state.", ["state"], registry=registry)
        self._samples = counter("samples", "Samples in committed steps.")
        self._faults = counter("workers_lost", "Workers lost, by cause.", "cause")
        self._joins = counter("workers_joined", "Workers that joined the running job.")
        self._join_delay = counter("join_delay_seconds", "Time that members waited in joiners' first steps.")
        self._recovery = counter("recovery_seconds", "Time spent recovering and regrouping, by phase.", "phase")
        self._step_seconds = prometheus.Histogram(
            "reknit_step_seconds", "The duration of committed steps.", registry=registry, buckets=_STEP_BUCKETS_S
        )
        for cause in Cause:
            self._faults.labels(cause)  # `increase()` misses the first fault of a series that did not start at 0.
        try:
            self._server, self._thread = prometheus.start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot serve metrics on {host}:{port}: {reason}") from None

    def event(self, event: Event) -> None:
        state = self._state
        for row in state.apply(event):
            self._samples.inc(row.samples)
            self._step_seconds.observe(row.seconds)
        if state.last and state.last is not self._last:
            self._last, self._recorded = state.last, dict(state.metrics)
        match event.kind:
            case Kind.ROSTER:
                present = Counter(worker.state for worker in state.workers)
                for name in WorkerState:
                    self._workers.labels(name).set(present[name])
            case Kind.WORKER_LOST if event.cause:
                self._faults.labels(event.cause).inc()
            case Kind.WORKER_JOINED:
                self._joins.inc()
            case Kind.JOIN_DELAY:
                self._join_delay.inc(event.seconds or 0.0)
            case Kind.RECOVERED:
                for phase, seconds in (event.phases or {}).items():
                    self._recovery.labels(phase).inc(max(seconds, 0.0))

    def collect(self) -> Iterator["Metric"]:
        """The registry calls this for each scrape. The script's names are labels, since they can be any text."""
        from prometheus_client.core import GaugeMetricFamily

        family = GaugeMetricFamily("reknit_metric", "The latest mean of each name in step.record.", labels=["name"])
        for name, mean in self._recorded.items():
            family.add_metric([name], math.nan if mean is None else mean)
        yield family

        rows = self._state.paces.values()  # That dict is replaced and never changed, too.
        for name, meaning, field in _OF_EACH_WORKER:
            family = GaugeMetricFamily(f"reknit_worker_{name}", meaning, labels=["worker"])
            for row in rows:
                family.add_metric([str(row.worker)], math.nan if (value := getattr(row, field)) is None else value)
            yield family
        meaning = "Where each member's recent steps went: data, compute, waiting or communication."
        family = GaugeMetricFamily("reknit_worker_step_seconds", meaning, labels=["worker", "part"])
        for row, part in itertools.product(rows, STEP_PARTS):
            family.add_metric([str(row.worker), part], getattr(row, part))
        yield family

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
