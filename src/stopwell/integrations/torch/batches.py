"""Inspect a `DataLoader`, and replace its batches with training and validation rows during the cooldown."""

from collections.abc import Sized
from typing import Any

from torch import distributed
from torch.utils import data

from stopwell.core.errors import StopwellError
from stopwell.stopping.cooldown_sampler import CooldownSampler

UNIFORM_SAMPLERS = (data.RandomSampler, data.SequentialSampler, data.DistributedSampler)


def count_dataset_rows(loader: object) -> int | None:
    dataset = getattr(loader, "dataset", None)
    return len(dataset) if isinstance(dataset, Sized) else None


def _is_uniform(loader: data.DataLoader) -> bool:
    """Return whether `loader` draws each row of its dataset once per epoch, in batches of one size."""
    sampler = getattr(loader, "sampler", None)
    # Lightning wraps a custom sampler in a subclass of DistributedSampler.
    wraps_sampler = hasattr(getattr(sampler, "dataset", None), "_sampler")
    return isinstance(sampler, UNIFORM_SAMPLERS) and not wraps_sampler and bool(loader.batch_size)


def _is_map_style(dataset: object) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, data.IterableDataset)


class CooldownBatches:
    """Batches of training and validation rows, collated as those of the training loader."""

    def __init__(
        self, loader: data.DataLoader, valid: data.Dataset | data.DataLoader, batch_size: int | None = None
    ) -> None:
        """`batch_size` is for a `loader` that a framework has wrapped, whose sampler is then not checked."""
        train_dataset: data.Dataset = getattr(loader, "dataset", None)
        valid_dataset = valid.dataset if isinstance(valid, data.DataLoader) else valid
        if not (_is_map_style(train_dataset) and _is_map_style(valid_dataset) and (batch_size or _is_uniform(loader))):
            raise StopwellError(
                "give_back needs one DataLoader with a batch_size and no custom sampler, "
                "and map-style training and validation datasets that have a length."
            )
        self._dataset = data.ConcatDataset([train_dataset, valid_dataset])
        self._collate = loader.collate_fn
        self._sampler = CooldownSampler(len(train_dataset), len(valid_dataset), batch_size or loader.batch_size)

    def get_batch(self, batch_index: int) -> Any:
        """Return what the loader's `collate_fn` makes of batch `batch_index`. Each process gets different rows."""
        if distributed.is_available() and distributed.is_initialized():
            batch_index = batch_index * distributed.get_world_size() + distributed.get_rank()
        return self._collate([self._dataset[index] for index in self._sampler[batch_index].tolist()])
