"""`reknit ray`: runs one `reknit run` on each machine of a Ray cluster, and replaces the machines that go away.

Ray only finds the machines. The supervisors train and heal as they do anywhere, through a store in the driver.

- `driver.py` asks Ray for the machines, passes on output and signals, and decides when the job is over.
- `node.py` is the actor on each machine.
- `copies.py` keeps the event logs, checkpoints and outputs on the driver's machine, which outlasts the others.
- `cluster.py` has what the driver needs to know about the cluster. It holds the only private calls into Ray.
"""
