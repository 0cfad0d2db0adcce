"""The layout of a serialized module, as in format.h."""

import enum
from struct import Struct

MAGIC = b"JXSPLICE"
VERSION = 1
NONE = 0xFFFFFFFF
ALIGNMENT = 16
CHECKED_FROM = 16  # the checksum covers the bytes from here on

MAX_BYTES = 1 << 30
MAX_RANK = 32
MAX_VARIABLES = 64
MAX_DEPTH = 64
MAX_IN_FLIGHT = 32
MAX_ROUTINE_ARRAYS = 8192
MAX_RECORDS = 1 << 22

FEATURE_PROGRAMS = 1
FEATURE_EXPORTS = 2
FEATURE_CUDA = 4
FEATURE_ROUTINES = 8
FEATURE_SERIAL = 16
FEATURE_BARE_IMAGES = 32
KNOWN_FEATURES = 63  # all of those

HEADER = Struct("<8sIIIII4x")  # magic, version, checksum, features, size, sections
SECTION = Struct("<IIII")  # kind, record size, offset, count
PTX_LAUNCH = Struct("<7I")  # grid, block, shared bytes


class Section(enum.IntEnum):
    BUFFERS = 1
    SLICES = 2
    THUNKS = 3
    IMAGES = 4
    CALLBACKS = 5
    WORDS = 6
    BYTES = 7


RECORDS = {
    Section.BUFFERS: Struct("<BBHIIIII"),  # role, dtype, flags, alias, dims, data
    Section.SLICES: Struct("<IBB2xIIQI4x"),  # buffer, dtype, flags, dims, offset, repeated axes
    Section.THUNKS: Struct("<IIIIIIIIII"),  # kind, target, entry, flags, slices, children, payload
    Section.IMAGES: Struct("<32sIIIIII"),  # digest, triple, features, data
    Section.CALLBACKS: Struct("<IIIIII"),  # kind, flags, key, data
    Section.WORDS: Struct("<q"),
    Section.BYTES: Struct("<B"),
}


class Role(enum.IntEnum):
    OPERAND = 0
    ALIASED = 1
    OUTPUT = 2
    SCRATCH = 3
    CONSTANT = 4


class ThunkKind(enum.IntEnum):
    SEQUENCE = 1
    KERNEL = 2
    CALLBACK = 3
    COPY = 4
    FILL = 5
    TRY = 6
    RAISE = 7
    SWITCH = 8
    WHILE = 9
    OVERLAP = 10
    PTX = 11
    ROUTINE = 12


BUFFER_BATCHED = 1
SLICE_WHOLE = 1
SLICE_WRITTEN = 2
SLICE_PASSED = 4
THUNK_SERIAL = 1
CALLBACK_HAS_EFFECT = 1
CALLBACK_DETACHED = 2
CALLBACK_ON_DEVICE = 4
