import torch
from accelerate import Accelerator
from common import Regressor, print_result, samples

accelerator = Accelerator(cpu=True)
model = Regressor()
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters(), lr=0.1), torch.utils.data.DataLoader(samples(), batch_size=8)
)
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(model(**batch)["loss"])
    optimizer.step()
print_result(model)
accelerator.end_training()
