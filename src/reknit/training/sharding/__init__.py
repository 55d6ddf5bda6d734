"""`job.shard`: state of which no member holds all.

A *shard* is all that the job keeps of one parameter: its optimizers' state and, in a sharded model, the weight. Each
belongs, whole, to a few *owners*, which `core.placement` chooses. Every owner runs the script's own optimizer on it, so
their copies stay equal with no traffic, and the bits are those of an unsharded job.

State is sharded only inside the loop.
`placement` ties the parts together, and is the one that the rest of reknit calls:

- `request`: the arguments of `job.shard`, and what is refused
- `holdings`: the shards that this worker has, behind the `state.guards` that the script sees in their place
- `moving`, `memory` and `saving`: how shards get to new owners, how many workers they need, and their checkpoints
- `updates`: `optimizer.step()`

A sharded model also has `filling` for its first weights, `frozen` for those that need no owner, `fsdp` and `on_demand`
to gather each unit just in time, `slices` to serve those gathers, and `gradients`.
"""
