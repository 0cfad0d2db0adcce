"""Whatever the bytes or the text, a reader returns or raises its own error.

These run a fixed set of examples. With JAXSPLICE_FUZZ_SECONDS, each draws new ones for that long.
"""

import dataclasses
import functools
import gzip
import hashlib
import json
import os
import re
import struct
import time
import zlib

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support import ROOT

import jaxsplice as js
from jaxsplice import _module
from jaxsplice._call import parse_signature
from jaxsplice._export import container, programs
from jaxsplice._tools.inspect import inspect

SECONDS = float(os.environ.get("JAXSPLICE_FUZZ_SECONDS", "0"))
GOLDEN = ROOT / "tests/golden/v1"
EXPORT = gzip.decompress((GOLDEN / "export-x86_64.gz").read_bytes())
LIBRARY = gzip.decompress((GOLDEN / "standalone-hexagon.so.gz").read_bytes())

EDITS = st.lists(st.tuples(st.integers(0, 2**30), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["io", "sm_²"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
PATHS = st.lists(st.integers(0, 20), min_size=1, max_size=5)


def fuzz(check, *strategies, examples=300):
    checks = list(hypothesis.HealthCheck)
    settings = {"database": None, "deadline": 10_000, "derandomize": not SECONDS, "suppress_health_check": checks}
    test = hypothesis.given(st.tuples(*strategies))(lambda arguments: check(*arguments))
    test = hypothesis.settings(max_examples=examples, **settings)(test)
    end = time.monotonic() + SECONDS
    test()
    while time.monotonic() < end:
        test()


def edited(data, edits, start=0, end=None):
    data, span = bytearray(data), (end or len(data)) - start
    for place, new in edits:
        place = start + place * 2654435761 % span  # Hypothesis favours small numbers
        data[place : place + len(new)] = new[: len(data) - place]
    return bytes(data)


def replaced(tree, path, value):
    if not path or not tree or not isinstance(tree, list | dict):
        return value
    tree, key = tree.copy(), list(tree if isinstance(tree, dict) else range(len(tree)))[path[0] % len(tree)]
    tree[key] = replaced(tree[key], path[1:], value)
    return tree


@pytest.fixture
def open_bytes(tmp_path):
    def open_bytes(data):
        (path := tmp_path / "file").write_bytes(data)
        for reader in (js.export.load, inspect):
            try:
                result = reader(path)
            except js.LoadError as error:
                result = str(error)
            assert result

    return open_bytes


def sealed_export(text, rest):
    body = struct.pack("<I", len(text)) + text + rest
    return EXPORT[:12] + hashlib.sha256(body).digest() + body


@functools.cache
def modules():
    found = programs.deserialize(container.read(EXPORT, ""), "")[1]
    return [*map(_module.write, found), *(path.read_bytes() for path in sorted(GOLDEN.glob("*.module")))]


def test_the_description_of_an_export(open_bytes):
    end = 48 + int.from_bytes(EXPORT[44:48], "little")

    def check(path, value, edits, by_bytes):
        text = json.dumps(replaced(json.loads(EXPORT[48:end]), path, value)).encode()
        open_bytes(sealed_export(edited(EXPORT[48:end], edits) if by_bytes else text, EXPORT[end:]))

    fuzz(check, PATHS, JSON, EDITS, st.sampled_from([False, False, False, True]))


def test_any_damage_to_an_export_is_found(tmp_path):
    def check(edits, cut):
        data = edited(EXPORT, edits)[: len(EXPORT) - cut]
        hypothesis.assume(data != EXPORT)
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(js.LoadError, match="damaged|newer"):
            js.export.load(tmp_path / "file", trust=True)

    fuzz(check, EDITS, st.just(0) | st.integers(0, len(EXPORT)))


def test_the_modules_in_an_export(open_bytes):
    def check(which, edits):
        data = edited(modules()[which], edits, 16, min(len(modules()[which]), 2000))
        open_bytes(data[:12] + struct.pack("<I", zlib.crc32(data[16:])) + data[16:])

    fuzz(check, st.integers(0, len(modules()) - 1), EDITS, examples=1000)


def test_the_description_of_a_library(open_bytes):
    start = LIBRARY.index(b"\x89JXSPLICE LIBRARY")
    fuzz(lambda edits: open_bytes(edited(LIBRARY, edits, start, start + 600)), EDITS)


def test_signatures():
    words = [*"(),;-> \n\t\0_07²é٣?+*/=[]{}", "->", "min(", ";a=", "n", "m", "()", "(n)", "(m,n)", "),(", "9" * 19]
    noise = st.lists(st.sampled_from(words) | st.text(max_size=2), max_size=12).map("".join)
    core = st.lists(st.sampled_from(["n", "m", "k2", "3", "0"]), max_size=3).map(lambda dims: f"({','.join(dims)})")
    side = st.lists(core, min_size=1, max_size=3).map(",".join)

    def check(operands, results, extra, place):
        text = f"{operands}->{results}"
        expected = np.lib._function_base_impl._parse_gufunc_signature(text)
        signature = parse_signature(text)
        assert [[tuple(map(str, core)) for core in side] for side in dataclasses.astuple(signature)[:2]] == [*expected]
        for other in (extra, text[:place] + extra + text[place:], f"{text};{extra}"):
            try:
                signature = parse_signature(other)
            except ValueError as error:
                assert re.match("(?s)cannot read the signature .* Write it like", str(error))
            else:
                assert parse_signature(str(signature)) == signature

    fuzz(check, side, side, noise, st.integers(0, 30), examples=1000)
