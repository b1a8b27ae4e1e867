"""Simulated deployments whose leaks are known by construction. Nothing here imports Sidelight."""

from testbed.deployments.generator import generate
from testbed.deployments.server import KEYS, Server
from testbed.deployments.settings import Counter, Deployment, Engine, Gateway
from testbed.deployments.transports import VirtualClock, serving, virtual_transport
from testbed.deployments.truths import CHECKS, doubt, truth

__all__ = [
    "CHECKS",
    "KEYS",
    "Counter",
    "Deployment",
    "Engine",
    "Gateway",
    "Server",
    "VirtualClock",
    "doubt",
    "generate",
    "serving",
    "truth",
    "virtual_transport",
]
