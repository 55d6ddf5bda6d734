import gc

import torch.distributed as dist
from common import Regressor, print_result, samples
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    "trainer-output", use_cpu=True, ddp_backend="gloo", max_steps=6, learning_rate=0.1, save_strategy="no", report_to=[]
)
trainer = Trainer(Regressor(), arguments, train_dataset=samples())
trainer.train()
print_result(trainer.model)
# DDP keeps the group alive, and a thread of Gloo's that outlives the interpreter aborts the process.
del trainer
gc.collect()
dist.destroy_process_group()
