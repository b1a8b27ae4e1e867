"""Packet captures built to order: one conversation, in any container and with any TCP trouble."""

import struct
from typing import NamedTuple

import dpkt

ETHERNET, RAW, COOKED, COOKED_2, VLAN = 1, 101, 113, 276, "vlan"
TUNNELS = {
    "vxlan": (4789, bytes.fromhex("0800000000010000")),
    "geneve": (6081, bytes.fromhex("0200655800010000 0108010100000007")),
}
START_S = 1_700_000_000


class Packet(NamedTuple):
    at_s: float
    from_client: bool
    sequence: int
    flags: int
    data: bytes
    port: int = 40000


def record(size, kind=23, opening=b"\0"):
    """A TLS record of `size` bytes in all."""
    return struct.pack(">BHH", kind, 0x0303, size - 5) + opening.ljust(size - 5, b"\xaa")


def conversation(answers, *, mss=1460, first_sequence=1000, port=40000, tls=True):
    """A TLS 1.3 handshake, and a request before each answer: a list of (gap, size)."""
    packets, now_s = [], 0.0
    next_sequence = {True: first_sequence, False: first_sequence}

    def send(gap_s, from_client, data, flags=dpkt.tcp.TH_ACK):
        nonlocal now_s
        now_s += gap_s
        for start in range(0, max(1, len(data)), mss):
            part = data[start : start + mss]
            sequence = next_sequence[from_client] % 2**32
            packets.append(Packet(now_s, from_client, sequence, flags, part, port))
            next_sequence[from_client] += len(part) + bool(flags & dpkt.tcp.TH_SYN)

    send(0, True, b"", dpkt.tcp.TH_SYN)
    send(0.001, False, b"", dpkt.tcp.TH_SYN | dpkt.tcp.TH_ACK)
    if tls:
        send(0.001, True, record(517, 22, b"\x01"))
        send(0.001, False, record(127, 22, b"\x02") + record(6, 20) + record(900) + record(74))
        send(0.001, True, record(6, 20) + record(74))
    for answer in answers:
        send(0.1, True, record(400) if tls else b"POST /v1/completions HTTP/1.1\r\n\r\n")
        for gap_s, size in answer:
            send(gap_s, False, record(size) if tls else b"HTTP/1.1 200".ljust(size))
    return packets


def frame(packet, link=ETHERNET, ipv6=False):
    if link in TUNNELS:
        port, header = TUNNELS[link]
        load = header + frame(packet, ETHERNET, ipv6)
        udp = dpkt.udp.UDP(sport=50000, dport=port, ulen=8 + len(load), data=load)
        return bytes(12) + b"\x08\x00" + bytes(dpkt.ip.IP(p=17, data=udp))
    ports, hosts = (packet.port, 443), (1, 2)
    if not packet.from_client:
        ports, hosts = ports[::-1], hosts[::-1]
    tcp = dpkt.tcp.TCP(
        sport=ports[0], dport=ports[1], seq=packet.sequence, flags=packet.flags, data=packet.data
    )
    source, destination = (bytes([host]).rjust(16 if ipv6 else 4, b"\0") for host in hosts)
    if ipv6:
        ip = dpkt.ip6.IP6(src=source, dst=destination, nxt=6, plen=len(tcp), data=tcp)
    else:
        ip = dpkt.ip.IP(src=source, dst=destination, p=6, data=tcp)
    kind = b"\x86\xdd" if ipv6 else b"\x08\x00"
    header = {
        ETHERNET: bytes(12) + kind,
        VLAN: bytes(12) + b"\x81\x00\x00\x07" + kind,
        COOKED: bytes(14) + kind,
        COOKED_2: kind + bytes(18),
    }.get(link, b"")
    return (header + bytes(ip)).ljust(60 if link == ETHERNET else 0, b"\0")


def pcap(packets, link=ETHERNET, *, ipv6=False, order="<", nano=False, snap=65535):
    magic, ticks = (0xA1B23C4D, 10**9) if nano else (0xA1B2C3D4, 10**6)
    number = ETHERNET if link == VLAN or link in TUNNELS else link
    parts = [struct.pack(order + "IHHiIII", magic, 2, 4, 0, 0, snap, number)]
    for packet in packets:
        data, time = frame(packet, link, ipv6), divmod(round(packet.at_s * ticks), ticks)
        lengths = min(snap, len(data)), len(data)
        parts += [struct.pack(order + "IIII", START_S + time[0], time[1], *lengths), data[:snap]]
    return b"".join(parts)


def pcapng(packets, order="<"):
    """Two interfaces, with different links and clocks, take the packets in turn."""

    def block(kind, body):
        body += bytes(-len(body) % 4)
        length = struct.pack(order + "I", len(body) + 12)
        return struct.pack(order + "I", kind) + length + body + length

    interfaces = [(ETHERNET, 6), (COOKED, 9)]
    parts = [block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1))]
    for link, digits in interfaces:
        parts.append(block(1, struct.pack(order + "HHIHHB7x", link, 0, 0, 9, 1, digits)))
    for index, packet in enumerate(packets):
        link, digits = interfaces[index % 2]
        data, ticks = frame(packet, link), START_S * 10**digits + round(packet.at_s * 10**digits)
        head = struct.pack(order + "5I", index % 2, *divmod(ticks, 2**32), len(data), len(data))
        parts.append(block(6, head + data))
    return b"".join(parts)
