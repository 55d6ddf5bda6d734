"""Two loops that use every kind of round: gathers, further passes, predictions, calls on the lead and closures."""

import hashlib
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from faults import OPTIONS, Faults
from torch import nn

import reknit

job = reknit.init(seed=3, exact=True, **OPTIONS.get("init", {}))
faults, data = Faults(job), torch.randn(60, 8)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4)).to(job.device)
critic, temperature = nn.Linear(4, 1).to(job.device), nn.ParameterList([torch.tensor(1.0)]).to(job.device)
optimizer = torch.optim.Adam([*model.parameters(), *temperature], 0.01)
state = {"best": 1e9, "rate": 0.01, "seen": []}
job.track(model=model, critic=critic, temperature=temperature, optimizer=optimizer, state=state)
job.on_resume(lambda: state.update(rate=OPTIONS.get("rate", 0.01)))


def digest(*tensors):
    return hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in tensors)).hexdigest()


def embed(x, point):
    faults.at(point)
    return model(x), model(x.flip(1))


def upload(name):
    faults.at("upload")
    Path(f"uploaded-{name}").touch()
    if name == 5:
        raise FileExistsError(17, "File exists", name)
    return random.random()


def predict(x):
    faults.at("predict")
    return {"rows": model(x).repeat(1, 32), "text": [f"{each:.2f}" for each in x[:, 0].tolist()]}


for _, step in enumerate(faults.steps(job.steps(data, global_batch_size=22, micro_batch_size=4, epochs=9))):
    try:
        factor = job.run_on_lead(lambda step=step: upload(step.number))
    except FileExistsError as error:
        factor = error.errno
    optimizer.param_groups[0]["lr"] = state["rate"]
    gathered = step.gather(lambda x: embed(x, "gather"))
    for x in step:
        left, right = map(step.splice, gathered, embed(x, "first pass"))
        step.backward(F.cross_entropy(left @ right.T * temperature[0], torch.arange(len(left), device=job.device)))
    optimizer.step()
    for x in step:
        step.backward(factor * critic(embed(x, "further pass")[0]).square().mean())
    optimizer.step()
    if step.ends_epoch:
        predictions = job.predict(data, predict, micro_batch_size=7)
        state["seen"].append((digest(predictions["rows"]), predictions["text"]))
        if step.loss < state["best"]:
            state["best"] = step.loss
            job.checkpoint("best")
    if step.number == 12:
        job.end_loop()

faults.step = None
faults.at("between")
between = digest(*model.state_dict().values())
job.run_on_lead(lambda: upload("between"))
model[4] = nn.Linear(16, 1).to(job.device)
optimizer = torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=2, history_size=3)
job.track(optimizer=optimizer)

for step in faults.steps(job.steps(data[:40], global_batch_size=20, micro_batch_size=5, max_steps=8)):
    faults.step = 100 + step.number
    faults.at("above closure")

    def closure(step=step):
        for x in step:
            faults.at("closure")
            step.backward((model(x) - x[:, :1]).square().mean() + int(between, 16) % 7 * model[4].bias.square().sum())
        return step.loss

    optimizer.step(closure)
    faults.write_row(step, loss=step.loss)

result = {"hash": digest(*model.state_dict().values(), *temperature), "between": between, "state": state}
job.run_on_lead(lambda: torch.save(result, "result.pt"))
