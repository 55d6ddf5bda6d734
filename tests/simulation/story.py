"""The simulation of `one_node` without its randomness, so that a test can say exactly what happens when."""

from simulation.one_node import Simulation, Worker

from reknit.core.events import Cause, Kind
from reknit.core.record import Exit


class Story(Simulation):
    """`job[n]` is worker n. Its script has six steps, and evaluates after steps 2, 3 and 6 and before step 3."""

    def __init__(self, workers, **settings):
        super().__init__(0, [], workers=workers, **settings)
        self.world.failure_rate = 1
        self.now = 0.0
        self.run_until(lambda: len(self.world.workers) == workers)
        for worker in self.world.live():
            worker.standing.has_updated = True  # So that no audit comes between the first two steps.

    def __getitem__(self, number):
        return self.world.workers[number]

    def run_until(self, condition, *, only=None):
        """Let the workers take turns, or `only` some of them. It stops after the very move that meets `condition`."""
        for _ in range(10_000):
            self._coordinate()
            for worker in self.world.live():
                if condition():
                    return
                if worker.number not in self.record.workers:
                    worker.end(137)
                elif self.record.workers[worker.number].is_stuck:
                    worker.exit = Exit(cause=Cause.STUCK, status=137, summary="was stuck")
                    worker.end(137)
                elif only is None or worker.number in only:
                    worker.directive = self.record.directive_for(worker.number)
                    worker.move()
            if condition():
                return
        raise AssertionError(f"that never happened: {self.log()}")

    def run_into(self, collective, *, step):
        """Until every member is inside that collective of that step, and none has left it."""

        def has_entered(worker):
            return worker.inside == collective and worker.member.step + 1 == step and worker.position.place == "step"

        self.run_until(lambda: any(map(has_entered, self.world.live())))
        for worker in self.world.live():
            if worker.member.holds_state:
                self.run_until(lambda worker=worker: has_entered(worker), only=[worker.number])

    def wait(self, seconds, *, only=()):
        """Let time pass, in which no worker moves but `only` those."""
        until = self.now + seconds
        self.run_until(lambda: self.now >= until, only=only)

    def kill(self, *numbers):
        for number in numbers:
            self[number].end(137)

    def run_to_the_end(self):
        self.run_until(lambda: self.record.result and not self.world.live())
        return self.record.result

    def log(self, kind=None):
        return [event.message for event in self.events if kind in (None, event.kind)]

    def sizes(self):
        return [event.world_size for event in self.events if event.kind is Kind.GROUPED]

    def _coordinate(self):
        self.now += 0.01
        for number in self.record.workers:
            if number not in self.world.workers:
                self.world.workers[number] = Worker(self.world, number)
            self.node.workers[number] = self[number].view()
        self.coordinator.observe(self.node, self.now)
        self.events += self.coordinator.decide(self.now)
