# TEMPORARY
from ..accelerators import pci_device

__all__ = ["pci_device"]
