"""The torch.library namespace. It is the module's name, so two bundles can be loaded side by side."""

import re

import torch

_NAMESPACE = re.sub(r"\W", "_", __package__)

library = torch.library.Library(_NAMESPACE, "FRAGMENT")
ops = getattr(torch.ops, _NAMESPACE)


def add_op_namespace_prefix(name: str) -> str:
    return f"{_NAMESPACE}::{name}"
