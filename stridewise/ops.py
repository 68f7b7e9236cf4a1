"""Ops whose sizes are dynamic: one binary for each dtype serves every shape.

Both turn ragged [request][table][ad] into [table][request][ad], and take FBGEMM's arguments.
"""

import torch

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.reorder import Shape
from stridewise.runtime_bench.runtime import reorder_calls
from stridewise.runtime_bench.runtime.reorder_calls import ReorderCall

__all__ = ["reorder_batched_ad_indices", "reorder_batched_ad_lengths"]


def reorder_batched_ad_lengths(
    cat_ad_lengths: torch.Tensor,
    batch_offsets: torch.Tensor,
    num_ads_in_batch: int,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
    *,
    device: str | None = None,
    variant: str = "optimized",
) -> torch.Tensor:
    """Reorder the lengths of ads from [request][table][ad] to [table][request][ad].

    With `broadcast_lengths` a request has one length for each table, which all its ads get.

    `max_batch_size` pads each table's row with zeros. The default `device` is the tensors' own.
    """
    reorder_calls.check_values("cat_ad_lengths", cat_ad_lengths)
    requests = reorder_calls.check_offsets("batch_offsets", batch_offsets)
    ads = fields.integer("num_ads_in_batch", num_ads_in_batch, 0)
    broadcast = fields.flag("broadcast_lengths", broadcast_lengths)
    if row := fields.integer("max_batch_size", max_batch_size, 0):
        if broadcast:
            raise InvalidValueError("max_batch_size cannot be combined with broadcast_lengths")
        if row < ads:
            raise InvalidValueError(f"max_batch_size ({row}) is below num_ads_in_batch ({ads})")
    count = cat_ad_lengths.numel()
    tables = _tables("cat_ad_lengths has", count, requests, ads, broadcast)
    shape = Shape(requests, tables, ads, broadcast, count, tables * (row or ads))
    return ReorderCall(shape, cat_ad_lengths, batch_offsets).run(device, variant)


def reorder_batched_ad_indices(
    cat_ad_offsets: torch.Tensor,
    cat_ad_indices: torch.Tensor,
    reordered_cat_ad_offsets: torch.Tensor,
    batch_offsets: torch.Tensor,
    num_ads_in_batch: int,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int = -1,
    *,
    device: str | None = None,
    variant: str = "optimized",
) -> torch.Tensor:
    """Reorder ragged segments of indices from [request][table][ad] to [table][request][ad].

    With `broadcast_indices` a request has one segment for each table, which all its ads get.

    Offsets are cumulative lengths with a leading zero. All are checked before anything moves.
    """
    if device in (None, "cpu") and variant == "optimized":
        tensors = cat_ad_offsets, cat_ad_indices, reordered_cat_ad_offsets, batch_offsets
        done = reorder_calls.usual_indices(
            *tensors, num_ads_in_batch, broadcast_indices, num_indices_after_broadcast
        )
        if done is not None:
            return done
    reorder_calls.check_values("cat_ad_indices", cat_ad_indices)
    segments = reorder_calls.check_offsets("cat_ad_offsets", cat_ad_offsets)
    reordered = reorder_calls.check_offsets("reordered_cat_ad_offsets", reordered_cat_ad_offsets)
    requests = reorder_calls.check_offsets("batch_offsets", batch_offsets)
    ads = fields.integer("num_ads_in_batch", num_ads_in_batch, 0)
    broadcast = fields.flag("broadcast_indices", broadcast_indices)
    tables = _tables("cat_ad_offsets describes", segments, requests, ads, broadcast)
    if reordered != tables * ads:
        raise InvalidValueError(
            f"reordered_cat_ad_offsets must have {tables * ads + 1} entries, for {tables} tables "
            f"and {ads} ads; got {reordered + 1}"
        )
    results = cat_ad_indices.numel()
    if broadcast:
        results = fields.integer("num_indices_after_broadcast", num_indices_after_broadcast, -1)
        if results < 0:
            results = max(int(reordered_cat_ad_offsets[-1]), 0)
    shape = Shape(requests, tables, ads, broadcast, cat_ad_indices.numel(), results)
    offsets = cat_ad_offsets, reordered_cat_ad_offsets
    return ReorderCall(shape, cat_ad_indices, batch_offsets, offsets).run(device, variant)


def _tables(subject: str, segments: int, requests: int, ads: int, broadcast: bool) -> int:
    """Return the number of tables that so many segments imply, or raise if none fits."""
    each, noun = (requests, "requests") if broadcast else (ads, "ads")
    if segments % each if each else segments:
        raise InvalidValueError(
            f"{subject} {segments} segments, which is not the same number of tables for each of "
            f"{each} {noun}"
        )
    return segments // each if each else 0
