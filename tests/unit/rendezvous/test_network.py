import contextlib
import time

from support.servers import free_port, wait_until

from reknit.core.record import Node, Record, Settings
from reknit.rendezvous.network import Prober


def test_a_probe_names_who_is_out_of_reach_and_a_node_that_is_cut_off_keeps_trying():
    with contextlib.closing(Prober("127.0.0.1")) as own, contextlib.closing(Prober("127.0.0.1")) as peer:
        ports = {"a": own.port, "b": peer.port, "c": free_port()}
        nodes = {name: Node(name=name, address="127.0.0.1", probe_port=port) for name, port in ports.items()}
        record = Record(job="1", settings=Settings(), nodes=nodes, probe=4)

        def answers(expected):
            own.poll(record, "a", time.monotonic())
            return own.answer == expected

        wait_until(lambda: answers((4, ["c"])), "the probe is answered")
        nodes["a"].cut_off, nodes["c"].probe_port = True, peer.port
        wait_until(lambda: answers((4, [])), "the probe is repeated")
