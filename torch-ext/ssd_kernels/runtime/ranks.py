"""What the ranks of a process group tell each other. Nothing is reduced, so no backend's order of summation counts."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

_REPORT_BYTES = 512


class Ranks:
    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError("there is no process group; call torch.distributed.init_process_group first")
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"group does not include this process, rank {dist.get_rank()}; call only on its members")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is a {type(group).__name__}, but must be a ProcessGroup, such as mesh.get_group()")
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def check_device(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.device.type not in self._backends and "cpu" not in self._backends:
            raise ValueError(f"{name} is on {tensor.device}, but group has backends only for {self._backends}")

    def gather(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """Each tensor from every rank, along a new first axis, in one collective. Give those of wider dtypes first."""
        place, sizes = tensors[0].device, [tensor.nbytes for tensor in tensors]
        padding = torch.zeros(16 - sum(sizes) % 16, dtype=torch.uint8, device=place)  # aligns the next rank's bytes
        message = torch.cat([*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors), padding])
        if self._backends.get(place.type, "gloo") == "gloo":  # which documents all_gather for CPU tensors only
            message = message.cpu()
        messages = message.new_empty((self.size, len(message)))
        dist.all_gather(list(messages), message, self._group)
        parts = messages.to(place).split([*sizes, len(padding)], 1)
        return [part.view(tensor.dtype).unflatten(1, tensor.shape) for part, tensor in zip(parts, tensors)]

    def agree(self, facts: Mapping[str, Any], refusal: Exception | None, near: object) -> None:
        """Raises on every rank if any has a refusal, or if their facts differ. `near` is an input, valid or not."""
        # Escaping may lengthen a character sixfold, so the text of a refusal travels outside the JSON.
        text = json.dumps(facts) if refusal is None else f"!{refusal}"
        report = text.encode(errors="replace")[:_REPORT_BYTES].ljust(_REPORT_BYTES)
        (reports,) = self.gather(torch.tensor(list(report), dtype=torch.uint8, device=self._place_for_reports(near)))
        if refusal is not None:
            raise refusal
        texts = [bytes(row).decode(errors="replace").rstrip() for row in reports.tolist()]
        for rank, other in enumerate(texts):
            if other.startswith("!"):
                raise ValueError(f"rank {rank} of the group refused its arguments: {other[1:]}")
        first = json.loads(texts[0])
        for rank, other in enumerate(texts):
            for name, value in json.loads(other).items():
                if value != first[name]:
                    raise ValueError(f"{name} is {first[name]} on rank 0 and {value} on rank {rank}, but must agree")

    def _place_for_reports(self, near: object) -> torch.device:
        if "cpu" in self._backends:
            return torch.device("cpu")
        return near.device if isinstance(near, torch.Tensor) and near.is_cuda else torch.device("cuda")
