from unittest.mock import Mock

from support.logs import Story

from reknit.core.events import Cause, Kind
from reknit.supervisor.output.reporter import ConsoleReporter


def test_an_error_is_shown_as_survived_only_once_its_own_loop_has_gone_on():
    reporter = ConsoleReporter(Mock(quiet=True), console := Mock())
    story = Story().start().launch(2).train(100).next_loop()
    story.decide(Kind.WORKER_LOST, step=1, cause=Cause.RAISED, detail="KeyError: 'x'")
    *earlier, last = story.delay_steps().train(2).events
    for event in earlier:
        reporter.event(event)
    console.print.assert_not_called()
    reporter.event(last)
    console.print.assert_called_once_with("reknit: the job went on after this error:\nKeyError: 'x'")
