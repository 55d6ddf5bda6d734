"""Workers that have a real client and no torch. They start quickly, and never train."""

import textwrap

CONNECTED = """
from reknit.coordinates import coordinates
from reknit.core.messages import Place, Position
from reknit.training.process.client import SupervisorClient
client = SupervisorClient(coordinates())
WORKER = client.worker
client.publish_position(Position(round=4, step=5, place=Place.STEP))
def idle():
    mark(f"ready{WORKER}", os.getpid())
    while True:
        time.sleep(0.02)
"""


def connected(source):
    return CONNECTED + textwrap.dedent(source)
