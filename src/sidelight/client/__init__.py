"""Pads requests, whose size gives a prompt's length to anyone who sees the traffic.

A body grows to the next power of two, and to 4,096 bytes at least. `sidelight proxy` removes the
padding.
"""

from sidelight.client._body import padded
from sidelight.client._transport import PaddingTransport

__all__ = ["PaddingTransport", "padded"]
