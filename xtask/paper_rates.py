"""Holds `xdpfit rate` against the rates that Krude et al. measured on a card.

Usage: paper_rates.py ARTIFACTS [XDPFIT]

ARTIFACTS is a checkout of github.com/johannes-krude/nfp-pred-artifacts. For each program that has no maps, the
packet of every measured path is put through the model of the driver, and the worst case is set beside the slowest.
"""

import bz2
import hashlib
import json
import re
import resource
import statistics
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

PROGRAMS = ["cloudflare", "quic-lb", "quic-lb-ipv6-options", "alaw2ulaw", "alaw2ulaw-opt"]
PATH_TOLERANCE = 0.06
MEAN_BOUND_LIMIT = 1.15


class Measured(NamedTuple):
    packet: bytes
    pps: float


def read_rates(data: Path, name: str) -> dict[str, float]:
    """The median rate of each path, by the digest of its packet."""
    rates = {}
    for archive in data.glob(f"measured-throughput/measure-xdp-ereport-{name}.k-*.dat.tar"):
        with tarfile.open(archive) as members:
            for member in members:
                file = members.extractfile(member)
                samples = bz2.decompress(file.read()).split() if file else []
                if samples:
                    rates[member.name.removesuffix(".bz2")[-16:]] = statistics.median(map(float, samples))
    return rates


def read_paths(data: Path, name: str) -> tuple[int, list[Measured]]:
    """The number of engines, and each path that was measured."""
    report = bz2.decompress((data / f"predictions/{name}.k.ereport").read_bytes()).decode()
    engines = int(re.findall(r"^bpf-workers: (\d+)", report, re.MULTILINE)[0])
    rates, paths = read_rates(data, name), {}
    for section in report.split("\n####"):
        cells = re.findall(r" (--|[0-9a-f]{2}) \|", section)
        table = "|0x0000|" + "".join(f" {cell} |" for cell in cells)
        digest = hashlib.sha256(table.encode()).hexdigest()[:16]
        if digest in rates:
            paths[digest] = Measured(bytes.fromhex("".join(cells).replace("--", "00")), rates[digest])
    return engines, list(paths.values())


def capture(packets: list[bytes]) -> bytes:
    header = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 0xFFFF, 1)
    return header + b"".join(struct.pack("<4I", 0, 0, len(packet), len(packet)) + packet for packet in packets)


def rate(xdpfit: str, *arguments: object) -> tuple[Any, float]:
    """The driver's figures, and the CPU seconds that the command took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [xdpfit, "rate", "--format", "json", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return json.loads(output)["programs"][0]["driver"], seconds


def main(artifacts: str, xdpfit: str = "xdpfit") -> int:
    data, ratios, is_within = Path(artifacts) / "data-paper", [], True
    print("| Program | Paths | Model against measured | Slowest path, cycles | Bound | Ratio | Packet found | CPU s |")
    print("| --- | --: | --- | --: | --: | --: | --: | --: |")
    for name in (f"xdp-{program}" for program in PROGRAMS):
        engines, paths = read_paths(data, name)
        program = data / f"programs/{name}.bpf.o"
        with tempfile.TemporaryDirectory() as folder:
            pcap = Path(folder) / "paths.pcap"
            pcap.write_bytes(capture([path.packet for path in paths]))
            driver, _ = rate(xdpfit, program, "--engines", engines, "--pcap", pcap)
            found, _ = rate(xdpfit, program, "--worst-pcap", Path(folder) / "worst.pcap")
        _, seconds = rate(xdpfit, program)
        errors = [packet["pps"] / path.pps - 1 for packet, path in zip(driver["packets"], paths, strict=True)]
        slowest, bound = max(packet["cycles"] for packet in driver["packets"]), driver["worst"]["cycles"]
        ratios.append(bound / slowest)
        is_within &= max(map(abs, errors)) <= PATH_TOLERANCE and bound >= slowest
        print(
            f"| {name} | {len(paths):,} | {min(errors):+.1%} to {max(errors):+.1%} | {slowest:,} | {bound:,} "
            f"| {ratios[-1]:.2f} | {found['worst']['found_cycles']:,} | {seconds:.1f} |"
        )
    mean = statistics.geometric_mean(ratios)
    print(f"| Geometric mean | | | | | **{mean:.2f}** | | |")
    return 0 if is_within and mean <= MEAN_BOUND_LIMIT else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else __doc__)
