"""An ordinary distributed script that knows nothing of dtypescope: `train.py ENGINE [--fault FAULT]`."""

import argparse
import time

import torch
import torch.distributed as dist
from models import Net, batch

parser = argparse.ArgumentParser()
parser.add_argument("engine")
parser.add_argument("--fault", choices=["crash", "branch"])
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
model = Net(optional=args.fault == "branch")
model.detour = args.fault == "branch" and rank == 0

if args.engine == "zero3":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to compile
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3, "reduce_bucket_size": 4096}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    for step in range(1000):
        engine.backward(engine(batch(rank, step)))
        engine.step()

if args.engine == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    for part in (*model.blocks, model):
        fully_shard(part)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1000):
    if args.fault == "crash" and step == 1:
        if rank == 0:
            time.sleep(600)  # as if it waited in NCCL, which doesn't notice that a peer has gone
        model.module.blocks[0].up.register_forward_pre_hook(lambda module, inputs: inputs[0].double())
        model.module(batch(rank, step))
    model(batch(rank, step)).backward()
    optimizer.step()
    optimizer.zero_grad()
