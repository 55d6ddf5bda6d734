"""Checks a folder that `scripts/saving.py` has written against the states of an undisturbed run."""

import copy
import functools

import torch
from support.scripts import saving

import reknit
from reknit.training.checkpoints.folder import CheckpointFolder


@functools.cache
def undisturbed_states():
    states = {}

    def note(loop, number, parts):
        states[loop, number] = copy.deepcopy([parts["model"].state_dict(), parts["optimizer"].state_dict()["state"]])

    saving.train(reknit.init(exact=True), 2, note)
    return states


def checked(location):
    """Every checkpoint has the state of its own step. Returns the loop and step of each, by name and oldest first."""
    folder, found = CheckpointFolder(location), {None: [], "best": []}
    for file in sorted((file for file in folder.files() if not file.status), key=lambda file: file.id.age):
        found[file.id.name].append(place := (file.id.loop, file.id.step))
        if file.id.step:
            state = reknit.load_checkpoint(f"{folder.location}/{file.file_name}")
            own = [state["model"], state["optimizer"]["state"]]
            torch.testing.assert_close(own, undisturbed_states()[place], rtol=0, atol=0, msg=file.file_name)
    return found
