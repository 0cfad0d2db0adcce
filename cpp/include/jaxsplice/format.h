// The serialized module: a header, a section table, and sections of fixed-width records.
//
// All integers are little-endian. Records refer to each other by index, never by address.
// Reserved fields are zero. A reader skips sections that it does not know, so an addition that
// changes what a module means must also set a bit in `Header::features`.
#ifndef JAXSPLICE_FORMAT_H_
#define JAXSPLICE_FORMAT_H_

#include <stdint.h>

namespace jaxsplice::format {

inline constexpr char kMagic[8] = {'J', 'X', 'S', 'P', 'L', 'I', 'C', 'E'};
inline constexpr uint32_t kVersion = 1;
// Set by a module that has thunks from kSwitch to kOverlap, or a callback of kind kHandler.
inline constexpr uint32_t kFeaturePrograms = 1;
// Set by a module that has a callback of kind kPickled or kChannel.
inline constexpr uint32_t kFeatureExports = 2;
// Set by a module that has a kPtx thunk, or a callback with a flag other than kCallbackHasEffect.
inline constexpr uint32_t kFeatureCuda = 4;
// Set by a module that has a kRoutine thunk.
inline constexpr uint32_t kFeatureRoutines = 8;
// Set by a module that has a thunk with kThunkSerial.
inline constexpr uint32_t kFeatureSerial = 16;
// Set by a module that has an image without its data.
inline constexpr uint32_t kFeatureBareImages = 32;
inline constexpr uint32_t kKnownFeatures = kFeaturePrograms | kFeatureExports | kFeatureCuda |
                                           kFeatureRoutines | kFeatureSerial | kFeatureBareImages;
inline constexpr uint32_t kNone = 0xffffffff;

inline constexpr uint32_t kMaxModuleBytes = 1u << 30;
inline constexpr uint32_t kMaxSections = 64;
inline constexpr uint32_t kMaxRecords = 1u << 22;  // buffers, slices, thunks, images, callbacks
inline constexpr uint32_t kMaxRank = 32;           // batch dimensions included
inline constexpr uint32_t kMaxVariables = 64;
inline constexpr uint32_t kMaxDepth = 64;            // of nested thunks
inline constexpr uint32_t kMaxInFlight = 32;         // background children of one kOverlap
inline constexpr uint32_t kMaxRoutineArrays = 8192;  // that one takes, or passes to a child

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t checksum;  // CRC-32, as in zlib, of every byte after this field
  uint32_t features;  // bits that a reader must know
  uint32_t size;      // of the whole module
  uint32_t num_sections;
  uint32_t reserved;
};

enum class SectionKind : uint32_t {
  kBuffers = 1,
  kSlices = 2,
  kThunks = 3,
  kImages = 4,
  kCallbacks = 5,
  kWords = 6,  // int64 values: dimensions and thunk indices
  kBytes = 7,  // names, constants and code
};

// The table of these follows the header.
struct Section {
  SectionKind kind;
  uint32_t record_size;
  uint32_t offset;  // from the start of the module; a multiple of 16
  uint32_t count;
};

// Consecutive records of another section.
struct Range {
  uint32_t first;
  uint32_t count;
};

// Buffers stand in this order, and all but constants match the call's operands and results.
enum class Role : uint8_t {
  kOperand = 0,
  kAliased = 1,  // a result that starts as an operand's value, in the same memory
  kOutput = 2,
  kScratch = 3,
  kConstant = 4,
};

// The caller may put any leading dimensions before `dims`.
inline constexpr uint16_t kBufferBatched = 1;

struct Buffer {
  Role role;
  uint8_t dtype;  // from abi.h
  uint16_t flags;
  uint32_t alias;  // kAliased: the operand's index; otherwise kNone
  Range dims;      // words; -1 - k is variable k, which has one value throughout a call
  Range data;      // kConstant: bytes, starting at a multiple of 16
};

// The slice is its whole buffer, with the shape that the caller gave. Otherwise it is `dims`
// elements of `dtype` at `offset`, in a buffer of fixed shape.
inline constexpr uint8_t kSliceWhole = 1;
// The thunk writes the slice.
inline constexpr uint8_t kSliceWritten = 2;
// The slice is part of an array that a routine passes to its child, and `buffer` is that array's
// place in the call. Below a routine, every slice is passed or constant. Elsewhere, none is passed.
inline constexpr uint8_t kSlicePassed = 4;

struct Slice {
  uint32_t buffer;
  uint8_t dtype;
  uint8_t flags;
  uint16_t reserved;
  Range dims;       // words
  uint64_t offset;  // in bytes
  // Bit k: leading axis k holds copies of one value, and broadcasts to any greater length.
  uint32_t repeated_axes;
  uint32_t reserved2;
};

enum class ThunkKind : uint32_t {
  kSequence = 1,  // runs `children` in order
  kKernel = 2,    // overload `entry` of the kernel named `payload` in image `target`
  kCallback = 3,  // callback `target`; its arguments come first, then the slices that it writes
  kCopy = 4,      // from the first slice to the second; they may overlap
  kFill = 5,      // repeats the element in `payload` over one slice
  kTry = 6,       // runs one child, and writes its failure's message, or zeros, to one slice
  kRaise = 7,     // fails with the message in one slice, if any; `entry` is 1 if that is an effect
  // Runs one child, chosen by a scalar slice. A bool chooses the first of two if it is true. An
  // int32 that is out of range chooses the last.
  kSwitch = 8,
  kWhile = 9,  // runs its first child, and then while a scalar bool slice is true, both in turn
  // Starts its children in order. `payload` has a uint32 deadline for each: the index of the child
  // before which it must have finished. Unless that is the next one, it runs in the background.
  kOverlap = 10,
  // Launches a kernel of the PTX in image `target`, with the address of each slice. `payload` is a
  // PtxLaunch, and then the kernel's name.
  kPtx = 11,
  // Runs the generated code named `payload` in image `target`, which may call `children`; see
  // detail/routine.h. With `entry` 1, it runs once for each place along all slices' first axis.
  kRoutine = 12,
};

struct PtxLaunch {
  uint32_t grid[3], block[3], shared_bytes;
};

// A kernel runs its whole batch on one thread, while no other such kernel of the process runs.
inline constexpr uint32_t kThunkSerial = 1;

// Thunks form a tree. Children stand before their parent, and the last thunk is the root.
struct Thunk {
  ThunkKind kind;
  uint32_t target;
  uint32_t entry;
  uint32_t reserved;  // the flags, such as kThunkSerial
  Range slices;       // each thunk's slices follow those of the thunk before it
  Range children;     // words
  Range payload;      // bytes
};

// A library of kernels, as described in abi.h.
struct Image {
  uint8_t digest[32];  // SHA-256 of `data`, which may be left out
  Range triple;        // bytes, such as "x86_64-linux-gnu"
  Range features;      // bytes: the CPU features that the code needs, separated by commas
  Range data;          // bytes: a shared object; PTX for "nvptx64-nvidia-cuda"; JSON for "native"
};

enum class CallbackKind : uint32_t {
  kLive = 1,     // `key` identifies an object of the process that made the module
  kNamed = 2,    // `key` is a registered name, and `data` says how to call it
  kHandler = 3,  // `key` names an XLA FFI handler, and `data` holds its attributes
  kPickled =
      4,  // `key` is the SHA-256 of a pickle in the export; `data` is as for kNamed, or empty
  kChannel = 5,  // `key` is the name of a channel, and `data` says which end, and for what items
};

// The call must run even if nothing uses its results.
inline constexpr uint32_t kCallbackHasEffect = 1;
// On a GPU: nothing waits for the call, which has no results.
inline constexpr uint32_t kCallbackDetached = 2;
// On a GPU: it takes the arrays where they are, and the stream.
inline constexpr uint32_t kCallbackOnDevice = 4;

struct Callback {
  CallbackKind kind;
  uint32_t flags;
  Range key;   // bytes
  Range data;  // bytes
};

static_assert(sizeof(Header) == 32 && sizeof(Section) == 16 && sizeof(Buffer) == 24 &&
              sizeof(Slice) == 32 && sizeof(Thunk) == 40 && sizeof(Image) == 56 &&
              sizeof(Callback) == 24);

}  // namespace jaxsplice::format

#endif  // JAXSPLICE_FORMAT_H_
