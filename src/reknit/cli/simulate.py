"""`reknit simulate`."""

import json
from collections.abc import Sequence
from dataclasses import fields

from reknit.cli import Parser
from reknit.core import ElasticConfig
from reknit.errors import UsageError
from reknit.simulate.replay import print_table, replay
from reknit.simulate.times import SECONDS_PER_UNIT
from reknit.simulate.trace import read_trace
from reknit.system import linux

_BYTES_PER_SHARD = 90
_MAX_SHARDS = 100_000_000
"""Placing this many takes about half a minute for each event."""

_DESCRIPTION = """\
Replay a trace of joins, leaves and crashes, with no processes. Shows the version, the
world size, the learning rate and the shards that each placement moved.

A trace is CSV or JSON Lines with three fields: time, event (join or add, leave, fail or
remove) and worker (a number or a name)."""

_EXAMPLES = """\
examples:
  reknit simulate trace.csv
  reknit simulate spot.csv --time-unit ms --reference-world-size 16 --max-world-size 24
  reknit simulate trace.jsonl --strict --json"""


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    config = ElasticConfig(**{field.name: getattr(options, field.name) for field in fields(ElasticConfig)})
    if config.dataset_shards > (most := min(_MAX_SHARDS, linux.memory_bytes() // _BYTES_PER_SHARD)):
        raise UsageError(f"--shards {config.dataset_shards} is too many: this machine can place at most {most:,}")
    if config.reference_world_size >= 2**64:
        raise UsageError("--reference-world-size must be below 2**64")
    try:
        trace = read_trace(options.trace, options.time_unit)
        events = replay(trace, config, strict=options.strict)
        if options.json:
            for event in events:
                print(json.dumps(vars(event)))
        else:
            print_table(events, trace, config)
    except MemoryError:
        raise UsageError("there is not enough memory: use fewer --shards, or a shorter trace") from None
    return 0


def _parser() -> Parser:
    parser = Parser("reknit simulate", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("trace", metavar="TRACE", help="the file to replay")
    parser.add_argument(
        "--time-unit", choices=SECONDS_PER_UNIT, help="the unit of numeric times (default: the header's, else s)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per accepted event")
    parser.add_argument("--strict", action="store_true", help="stop at the first refused event, and exit 1")

    rules = parser.add_argument_group("rules")
    rules.add_argument(
        "--base-learning-rate",
        "--lr",
        type=float,
        default=ElasticConfig.base_learning_rate,
        metavar="RATE",
        help="the rate at the reference world size (default: %(default)s)",
    )
    for flags, default, purpose in [
        (["--reference-world-size"], ElasticConfig.reference_world_size, "the world size that the rate was tuned for"),
        (["--dataset-shards", "--shards"], 1024, "how many shards to place"),
        (["--min-world-size"], ElasticConfig.min_world_size, "refuse a leave below this size"),
        (["--max-world-size"], ElasticConfig.max_world_size, "refuse a join above this size"),
        (["--warmup-steps"], ElasticConfig.warmup_steps, "steps from the base rate to the scaled rate"),
    ]:
        shown = "no limit" if default is None else default
        rules.add_argument(*flags, type=int, default=default, metavar="N", help=f"{purpose} (default: {shown})")
    return parser
