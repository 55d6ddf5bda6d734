"""The settings that two scripts must share for one to load the other's state.

Checkpoints store these keys and values, so neither may change within a format. The labels are only for messages.
A key is a kind, followed by what it is about, as in `shape/model.head.weight`.
"""

import re

ScriptSettings = dict[str, str]

_LABELS = {
    "seed": "the seed",
    "dataset_length": "the dataset's length",
    "data_order": "the data order",
    "shard_count": "the number of shards",
    "shard_names": "the checksum of the shards' names, in their order,",
    "lane_count": "the number of lanes (micro-batches in a step)",
    "stream_readers": "the way in which the stream is read",
    "tracked": "the set of tracked names",
    "shape": "the shape of {}",
    "dtype": "the dtype of {}",
    "param_groups": "the number of parameter groups of {}",
    "param_group": "parameter group {} of {}",
    "device_type": "the kind of device",
}

_OF_ONE_ORDER = frozenset(["lane_count", "stream_readers"])
"""Under an adapter, a job that began with checkpoint format 2 has the first, and a script now has the second."""

_FORMAT_1_KEYS = {
    r"the seed": r"seed",
    r"the dataset's length": r"dataset_length",
    r"the data order": r"data_order",
    r"the number of shards": r"shard_count",
    r"the checksum of the shards' names, in their order,": r"shard_names",
    r"the number of lanes \(micro-batches in a step\)": r"lane_count",
    r"the set of tracked names": r"tracked",
    r"the shape of (.*)": r"shape/\1",
    r"the number of parameter groups of (.*)": r"param_groups/\1",
    r"parameter group (\d+) of (.*)": r"param_group/\1/\2",
}


def first_difference(own: ScriptSettings, other: ScriptSettings, there: str) -> str | None:
    """Describe a setting that differs. `there` says where `other` comes from, as in "in the checkpoint"."""
    for key in own | other:
        if own.get(key) != other.get(key) and (key not in _OF_ONE_ORDER or key in own.keys() & other.keys()):
            ours = own.get(key, "absent")[:300]
            theirs = other.get(key, "absent")[:300]
            return f"{_label(key)} is {ours} here, and {theirs} {there}"
    return None


def from_format_1(fixed: dict[str, str]) -> ScriptSettings:
    """Format 1 used the wording of its messages as keys."""
    settings = {}
    for sentence, value in fixed.items():
        for pattern, template in _FORMAT_1_KEYS.items():
            if match := re.fullmatch(pattern, sentence, re.DOTALL):
                key = match.expand(template)
                if key.startswith("shape/"):
                    settings[key], settings[f"dtype/{match[1]}"] = value.split(" of ")
                else:
                    settings[key] = "custom" if (key, value) == ("data_order", "given by order=") else value
    return settings


def _label(key: str) -> str:
    """A key with no label is the name of an argument, such as `global_batch_size`."""
    label = _LABELS.get(key.partition("/")[0], key)
    return label.format(*key.split("/", label.count("{}"))[1:])
