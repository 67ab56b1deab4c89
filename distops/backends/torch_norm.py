"""The global gradient norm of a torch model, however it is spread over ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from distops.backends.torch_arrays import spans_ranks
from distops.core.errors import DistopsError

# float32 loses digits over long sums, so only this many squares are added up before float64.
_ROW = 4096
_SMALL = 16 * _ROW  # Below this, the call costs more than joining the tensor to others.
_BATCH = 1 << 22  # Elements in a temporary copy.


def grad_norm(source: Any, scaler: Any, group: Any) -> Any:
    with torch.no_grad():
        owners = _owners(source)
        device = owners[0].device if owners else torch.device("cpu")
        plain, by_mesh = _sort_by_mesh(owners)
        total = _sum_of_squares(plain, device)
        for mesh, by_copies in by_mesh.items():
            part = torch.zeros((), dtype=torch.float64, device=device)
            for copies, blocks in by_copies.items():
                part += _sum_of_squares(blocks, device) / copies
            for mesh_group in mesh.get_all_groups():
                dist.all_reduce(part, group=mesh_group)
            total += part
        if group is not None:
            group = group.get_group() if hasattr(group, "get_group") else group
            if not owners and dist.get_backend(group) == "nccl":
                total = total.cuda()
            dist.all_reduce(total, group=group)
        norm = total.sqrt()
        if scaler is not None and _is_still_scaled(scaler):
            norm /= scaler.scale(torch.ones((), device=norm.device))
        return norm if owners and owners[0].dtype == torch.float64 else norm.float()


def _owners(source: Any) -> list[Any]:
    """The parameters or gradients that `source` stands for, each once."""
    if isinstance(source, torch.Tensor):
        return [source]
    if isinstance(source, torch.nn.Module):
        return list(source.parameters())
    if isinstance(source, torch.optim.Optimizer):
        source = [group["params"] for group in source.param_groups]
    found = {}
    for item in source.values() if isinstance(source, Mapping) else source:
        if isinstance(item, torch.Tensor):
            found[id(item)] = item
        elif isinstance(item, torch.nn.Module | Mapping | list | tuple):
            found.update((id(tensor), tensor) for tensor in _owners(item))
        elif item is not None:
            raise DistopsError(
                f"grad_norm got a {type(item).__name__}: give a model, parameters or gradients."
            )
    return list(found.values())


def _sort_by_mesh(owners: list[Any]) -> tuple[list[Any], dict[Any, dict[int, list[Any]]]]:
    """Plain gradients; and local blocks by their mesh and by how many ranks hold a copy."""
    plain = []
    by_mesh: dict[Any, dict[int, list[Any]]] = {}
    for owner in owners:
        is_parameter = isinstance(owner, torch.nn.Parameter) or (
            owner.requires_grad and owner.is_leaf
        )
        grad = owner.grad if is_parameter else owner
        if type(grad) is torch.Tensor or not spans_ranks(owner):
            if grad is not None:
                plain.append(grad)
            continue
        mesh = owner.device_mesh
        if mesh.get_coordinate() is None:
            continue
        # Even without a gradient here, since other ranks may have one.
        by_copies = by_mesh.setdefault(mesh, defaultdict(list))
        if grad is not None:
            if any(placement.is_partial() for placement in grad.placements):
                grad = grad.redistribute(placements=_summed(grad.placements))
            sizes = zip(mesh.shape, grad.placements, strict=True)
            copies = math.prod(size for size, placement in sizes if placement.is_replicate())
            by_copies[copies].append(grad.to_local())
    return plain, by_mesh


def _summed(placements: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [Replicate() if placement.is_partial() else placement for placement in placements]


def _sum_of_squares(grads: list[Any], device: Any) -> Any:
    total = _add_up(grads, device, is_careful=False)
    # Squares leave float32's range long before values do. On the CPU, looking costs no wait.
    if grads and total.is_cpu and not 1e-20 < total.item() < math.inf:
        return _add_up(grads, device, is_careful=True)
    return total


def _add_up(grads: list[Any], device: Any, *, is_careful: bool) -> Any:
    norms = []
    for flat in _flattened(grads):
        needs_range = is_careful or flat.dtype in (torch.bfloat16, torch.float64)
        dtype = torch.float64 if needs_range else torch.float32
        for batch in (flat,) if flat.dtype == dtype else flat.split(_BATCH):
            whole = len(batch) - len(batch) % _ROW
            if whole:
                rows = batch[:whole].view(-1, _ROW)
                norms.append(torch.linalg.vector_norm(rows, dim=1, dtype=dtype).to(device))
            if whole < len(batch):
                norms.append(torch.linalg.vector_norm(batch[whole:], dtype=dtype)[None].to(device))
    if not norms:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.cat(norms).double().square().sum()


def _flattened(grads: list[Any]) -> Iterator[Any]:
    """Large gradients one by one, and small ones joined."""
    small = defaultdict(list)
    for grad in grads:
        if grad.layout is not torch.strided:
            grad = grad.coalesce().values() if grad.is_sparse else grad.values()  # noqa: PLW2901
        if grad.numel() < _SMALL:
            small[grad.dtype, grad.device].append(grad)
        else:
            yield _real(grad.reshape(-1))
    for alike in small.values():
        count = 4 * _BATCH // _SMALL
        for start in range(0, len(alike), count):
            yield _real(_join(alike[start : start + count]))


def _real(flat: Any) -> Any:
    return torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat


def _join_in_python(tensors: list[Any]) -> Any:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


_join = getattr(torch._utils, "_flatten_dense_tensors", _join_in_python)


def _is_still_scaled(scaler: Any) -> bool:
    if not scaler.is_enabled():
        return False
    states = getattr(scaler, "_per_optimizer_states", None)
    if states is None:
        raise DistopsError(
            "cannot tell whether this scaler has unscaled the gradients: call scaler.unscale_() "
            "first, and leave out `scaler=`."
        )
    return all(state["stage"].name == "READY" for state in states.values())
