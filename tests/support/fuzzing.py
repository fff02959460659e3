"""Mutators for our own sample files, and caps on time and memory to read the mutants under.

    rng = random.Random(0)
    path.write_bytes(mutated_bytes(sample, rng))
    result = result_or_refusal(lambda: ampinspect.read_log(path))

Each mutator draws only from `rng`, so a seed gives the same mutant again.
"""

import contextlib
import copy
import io
import json
import math
import os
import pickletools
import resource
import signal
import struct
import zipfile
from pathlib import Path

from ampinspect.errors import Error, is_out_of_memory

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))  # multiplies the number of mutants

# Caps


class TookTooLong(BaseException):
    """Not an `Exception`, so that a reader cannot report it as a damaged file."""


@contextlib.contextmanager
def _time_cap(seconds):
    def stop(*_):
        raise TookTooLong(f"still running after {seconds} s of CPU time")

    handler = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, which a busy machine does not stretch
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


@contextlib.contextmanager
def _memory_cap(megabytes):
    sizes = Path("/proc/self/statm")
    if not sizes.exists():
        yield
        return
    in_use = int(sizes.read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    limits = [limit for limit in before if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_AS, (min([in_use + megabytes * 2**20, *limits]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextlib.contextmanager
def capped(seconds=30, megabytes=2000):
    """Allow so much CPU time, and on Linux so much more address space. Mapping a file takes address space too."""
    with _memory_cap(megabytes), _time_cap(seconds):
        yield


def result_or_refusal(read, **caps):
    """What `read()` returns under the caps, or the `ampinspect.Error` that it raises. Either must be fit to show.

    A refusal that only came of reaching the cap on memory fails, since without the cap it would have taken the memory.
    """
    with capped(**caps):
        try:
            outcome = read()
        except Error as refusal:
            outcome = refusal
        assert 0 < len(str(outcome).encode()) < 20_000  # a lone surrogate could not be printed
        if hasattr(outcome, "_repr_html_"):
            assert "<script" not in outcome._repr_html_()
    cause = getattr(outcome, "__cause__", None)
    assert cause is None or not is_out_of_memory(cause), f"ran out of memory: {cause!r}"
    return outcome


# Bytes

_EDGES = [0, 1, 127, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1]


def _piece(data, rng):
    start = rng.randrange(len(data) + 1)
    return data[start : start + rng.choice([1, 2, 8, 64, 1000])]


def _edge_number(rng):
    width = rng.choice([1, 2, 4, 8])
    return (rng.choice(_EDGES) % 256**width).to_bytes(width, "little")


def mutated_bytes(data, rng, words=()):
    """`data` with a few bytes changed, dropped, repeated or cut off. `words` are bytes that mean something in it."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        # Headers and indexes lie at the two ends.
        near_start = min(len(data), rng.randrange(200))
        at = rng.choice([rng.randrange(len(data) + 1)] * 3 + [near_start, len(data) - near_start])
        new = rng.choice([rng.randbytes(1), _edge_number(rng), _piece(data, rng), rng.choice(words or [b"\0"])])
        action = rng.choices(["overwrite", "insert", "repeat", "drop", "cut"], [8, 4, 1, 3, 1])[0]
        if action == "overwrite":
            data[at : at + len(new)] = new
        elif action == "insert":
            data[at:at] = new
        elif action == "repeat":
            data[at:at] = new * (rng.choice([100, 5_000, 50_000]) // max(1, len(new)))
        elif action == "drop":
            del data[at : at + len(new)]
        else:
            del data[at:]
    return bytes(data)


# JSON

ODD_VALUES = [
    *(None, True, False, [], {}, [[]], [None], {"": None}),
    *(0, 1, -1, 2**31, 2**63, -(2**63), 10**30, 10**400, 0.5, 1e-320, 1e308, math.inf, -math.inf, math.nan),
    *("", "0", "nan", "..", "a/b", "\0", "\ud800", "<script>", "x" * 100_000),
    *([0] * 10_000, [2**31] * 3, [-1, -1]),
]
_DEEP = "a value that is nested deeply"


def places_in(tree):
    """Every (container, key) in a tree of dicts and lists."""
    found = []
    containers = [tree]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            found.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    return found


def mutated_tree(tree, rng, values=ODD_VALUES):
    """A copy of a tree of dicts and lists, in which a few values are replaced, dropped, moved or wrapped."""
    root = [copy.deepcopy(tree)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        places = places_in(root)
        container, key = rng.choice(places)
        action = rng.choices(["replace", "borrow", "wrap", "nudge", "drop"], [6, 2, 1, 2, 2])[0]
        if action == "drop" and container is not root:
            del container[key]
        elif action == "borrow":
            other, other_key = rng.choice(places)
            container[key] = copy.deepcopy(other[other_key])
        elif action == "wrap":
            container[key] = rng.choice([[container[key]], {"0": container[key]}])
        elif action == "nudge" and type(container[key]) is int:
            container[key] += rng.choice([-1, 1, 2**32])
        else:
            container[key] = copy.deepcopy(rng.choice(values))
    return root[0]


def mutated_json(text, rng):
    """JSON text with its tree mutated. It may be nested more deeply than Python's parser can follow."""
    tree = mutated_tree(json.loads(text), rng, [*ODD_VALUES, _DEEP, _DEEP])
    depth = rng.choice([50, 400, 900, 100_000])
    return json.dumps(tree, indent=rng.choice([None, 2])).replace(f'"{_DEEP}"', "[" * depth + "]" * depth)


# Containers


def with_safetensors_header(data, change):
    """A safetensors file whose header is `change(text)`, with its length put right."""
    (length,) = struct.unpack("<Q", data[:8])
    header = change(data[8 : 8 + length].decode()).encode()
    return struct.pack("<Q", len(header)) + header + data[8 + length :]


def with_zip_record(data, name, change):
    """A zip archive whose record that ends in `name` is `change(bytes)`, with its size and checksum put right."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        for record in old.namelist():
            content = old.read(record)
            new.writestr(zipfile.ZipInfo(record), change(content) if record.endswith(name) else content)
    return file.getvalue()


# Pickles


def pickled_int(value):
    return b"I%d\n" % value


def doubling(levels, kind=tuple):
    """Opcodes that wrap the top of the stack in pairs of itself. Written out, it would be there 2**levels times."""
    return {tuple: b"2\x86", list: b"r\xff\xff\xff\x000(j\xff\xff\xff\x00j\xff\xff\xff\x00l"}[kind] * levels


_ODD_OPCODES = [
    *(b"N", b"]", b"}", b")", b"\x88", b"\x8f", b"G\x7f\xf8\0\0\0\0\0\0", b"V\\ud800\n", b"V<script>\n"),
    *(b"ctorch\nSize\n", b"ccollections\nOrderedDict\n", b"ccollections\nCounter\n", b"cbuiltins\nset\n"),
    *(b"ctorch._utils\n_rebuild_tensor_v2\n", b"ctorch\nfloat8_e4m3fn\n", b"ctorch\nqint8\n", b"cunknown\nname\n"),
    *(b"\x96" + struct.pack("<Q", 2**33), b"\x8e" + struct.pack("<Q", 2**40), b"\x95" + struct.pack("<Q", 2**40)),
]
_WRAPPERS = [doubling(60), doubling(60, list), b"\x85" * 400, b"\x85" * 5_000, b"2\x86", b"\x85", b"2b", b")R", b"Q"]


def mutated_pickle(data, rng):
    """The first pickle in `data` with a few whole opcodes changed, so that most mutants are read to their end."""
    found = list(pickletools.genops(data))
    starts = [start for _, _, start in found]
    end = starts[-1] + 1
    opcodes = [data[start:stop] for start, stop in zip(starts, [*starts[1:], end], strict=True)]
    kinds = [opcode.stack_after[-1].name if opcode.stack_after else "" for opcode, _, _ in found]
    numbers = [at for at, kind in enumerate(kinds) if kind == "int"]
    values = [at for at, (opcode, _, _) in enumerate(found) if opcode.stack_after and opcode.name != "MARK"]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.choice(values)
        action = rng.choices(["number", "alike", "replace", "wrap", "drop"], [4, 3, 3, 3, 1])[0]
        if action == "number" and numbers:
            opcodes[rng.choice(numbers)] = pickled_int(rng.choice([*_EDGES, 0, 0, -1, 10**400]))
        elif action == "alike":
            opcodes[at] = opcodes[rng.choice([other for other in values if kinds[other] == kinds[at]])]
        elif action == "replace":
            opcodes[at] += b"0" + rng.choice(_ODD_OPCODES)
        elif action == "wrap":
            opcodes[at] += rng.choice(_WRAPPERS)
        else:
            opcodes[rng.randrange(len(opcodes))] = b""
    return b"".join(opcodes) + data[end:]
