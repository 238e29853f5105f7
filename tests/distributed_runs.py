"""A script for `torchrun` with two processes: fit each PyTorch adapter on half of the rows, and save the weights."""

import os
from pathlib import Path

import numpy as np
import torch

import framework_runs
import stopwell
from framework_runs import FIT_FUNCTIONS, FitConfig
from stopwell.stopping.fingerprints import hash_rows

DISTRIBUTED_OPTIONS = {
    "torch": {"wrap": lambda model, optimizer: (torch.nn.parallel.DistributedDataParallel(model), optimizer)},
    "lightning": {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False},
    "trainer": {},
}

rank = int(os.environ["RANK"])
all_keys = sorted(hash_rows(framework_runs.X_VALID))
for name in ("X", "Y", "X_VALID", "Y_VALID"):
    setattr(framework_runs, name, getattr(framework_runs, name)[rank::2])
torch.distributed.init_process_group("gloo")

for framework, options in DISTRIBUTED_OPTIONS.items():
    for is_auto in (True, False):
        directory = Path(f"{framework}-{is_auto}")
        directory.mkdir(exist_ok=True)
        config = FitConfig(
            directory,
            epochs=12,
            batch_size=32,
            learning_rate=0.1,
            has_batch_norm=True,
            stopper_options={"max_minutes": 30} if is_auto else {},
        )
        with stopwell.track(directory.name) as run:
            result = FIT_FUNCTIONS[framework](is_auto, config, **options)
        if rank == 0 and (is_auto or framework != "torch"):
            keys = sorted(run._recorder._end_event.rows().keys)
            # The Trainer shards each process's half again.
            is_resharded = framework == "trainer" and len(keys) == 128 and set(keys) < set(all_keys)
            assert keys == all_keys or is_resharded, framework
        weights = torch.cat([tensor.flatten().float() for tensor in result.model.state_dict().values()])
        np.save(f"{directory}-{rank}.npy", [result.stopper.outcome.best_value, *weights])
