"""What the adapters for `transformers` and Lightning have in common. Nothing here imports a framework.

A framework keeps its own loop, and believes that it is one rank of the reference world. Its loader yields only
placeholders, and a whole step of reknit's, with any repeats after a fault, runs inside one of its hooks. So its
counters are equal on every member. A joiner enters that loop at its top, and is given the job's counters where it asks
for its first batch. The micro-batch at position `p` is the one that rank `p % size` would have had as its batch `p //
size`.
"""
