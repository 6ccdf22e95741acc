"""Reads cubins and hsacos with no GPU. It needs only the standard library, and nvdisasm to count SASS."""

from .code_object import CodeObject
from .reader import read_code_object

__all__ = ["CodeObject", "read_code_object"]
