#include <fstream>
#include <functional>
#include <random>

#include "support.h"

namespace jaxsplice::test {
namespace {

// Copies the first half of a float32[4] operand to the result, and fills the rest with 7.
Builder example() {
  Builder b;
  const uint32_t in = b.buffer(Role::kOperand, JAXSPLICE_FLOAT32, {4});
  const uint32_t out = b.buffer(Role::kOutput, JAXSPLICE_FLOAT32, {4});
  const int64_t copy =
      b.thunk(ThunkKind::kCopy, {b.part(in, 0, {2}), written(b.part(out, 0, {2}))});
  const int64_t fill = b.thunk(ThunkKind::kFill, {written(b.part(out, 8, {2}))}, bytes_of(7.0f));
  b.thunk(ThunkKind::kSequence, {}, "", {copy, fill});
  return b;
}

std::string golden(const std::string& name) {
  std::ifstream file(GOLDEN_DIR "/" + name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST(Module, LoadsAndRuns) {
  Runner runner;
  ASSERT_EQ(runner.load(example().serialize()), "");
  Tensor<float> in({4}, {1, 2, 3, 4}), out({4});
  ASSERT_EQ(runner.run({in}, {out}), "");
  EXPECT_EQ(out.values, (std::vector<float>{1, 2, 7, 7}));
}

TEST(Module, ChecksumIsZlibs) { EXPECT_EQ(runtime::crc32("123456789", 9), 0xcbf43926); }

TEST(Module, RunsTheGoldenFileOfVersion1) {
  Runner runner;
  ASSERT_EQ(runner.load(golden("v1/moves.module")), "");
  Tensor<float> x({4}, {1, 2, 3, 4}), y({6}, {10, 11, 12, 13, 14, 15});
  Tensor<float> updated({6}), fresh({4}), scratch({4});
  ASSERT_EQ(runner.run({x, y}, {updated, fresh, scratch}), "");
  EXPECT_EQ(updated.values, (std::vector<float>{10, 10, 11, 12, -1, -1}));
  EXPECT_EQ(fresh.values, (std::vector<float>{3, 4, 0.5, 0.25}));
}

TEST(Module, RefusesEveryTruncation) {
  const std::string module = example().serialize();
  for (size_t size = 0; size < module.size(); ++size) {
    EXPECT_MENTIONS(Runner().load(module.substr(0, size)), "truncated");
  }
}

TEST(Module, RefusesEveryFlippedBit) {
  const std::string module = example().serialize();
  for (size_t bit = 0; bit < module.size() * 8; ++bit) {
    std::string flipped = module;
    flipped[bit / 8] ^= static_cast<char>(1 << bit % 8);
    EXPECT_NE(Runner().load(flipped), "") << "bit " << bit;
  }
}

TEST(Module, NamesBothVersions) {
  std::string module = example().serialize();
  module[offsetof(format::Header, version)] = 9;
  EXPECT_MENTIONS(Runner().load(module), "version 9, but this jaxsplice reads up to version 1");
}

TEST(Module, RefusesUnknownFeatures) {
  std::string module = example().serialize();
  module[offsetof(format::Header, features) + 3] = 0x40;
  EXPECT_MENTIONS(Runner().load(sealed(module)), "Upgrade jaxsplice");
}

TEST(Module, SkipsUnknownSections) {
  std::string module = example().serialize();
  module[sizeof(format::Header) + 3 * sizeof(format::Section)] = 99;  // was the unused images
  EXPECT_EQ(Runner().load(sealed(module)), "");
}

TEST(Module, RefusesMalformedRecords) {
  const std::pair<const char*, std::function<void(Builder&)>> cases[] = {
      {"unknown dtype", [](Builder& b) { b.buffers[0].dtype = 17; }},
      {"unknown role", [](Builder& b) { b.buffers[1].role = Role{9}; }},
      {"out of order", [](Builder& b) { b.buffers[0].role = Role::kScratch; }},
      {"aliases no operand", [](Builder& b) { b.buffers[1].role = Role::kAliased; }},
      {"dimensions out of range", [](Builder& b) { b.buffers[0].dims.first = 0xffffffff; }},
      {"variable out of range", [](Builder& b) { b.words[0] = -65; }},
      {"no fixed size", [](Builder& b) { b.words[0] = -1; }},
      {"is too large", [](Builder& b) { b.words[0] = INT64_MAX; }},
      {"names no buffer", [](Builder& b) { b.slices[0].buffer = 2; }},
      {"read-only", [](Builder& b) { b.slices[1].buffer = 0; }},
      {"past the end", [](Builder& b) { b.slices[2].offset = 12; }},
      {"past the end", [](Builder& b) { b.slices[2].offset = UINT64_MAX - 3; }},
      {"misaligned", [](Builder& b) { b.slices[2].offset = 2; }},
      {"different sizes", [](Builder& b) { b.slices[0].dims = b.add_words({1}); }},
      {"wrong size", [](Builder& b) { b.thunks[1].payload.count = 2; }},
      {"unknown kind", [](Builder& b) { b.thunks[0].kind = ThunkKind{77}; }},
      {"another parent", [](Builder& b) { b.thunks[2].children = b.add_words({0, 0}); }},
      {"another parent", [](Builder& b) { b.thunks[2].children = b.add_words({2}); }},
      {"no parent", [](Builder& b) { b.thunks[2].children = b.add_words({0}); }},
      {"no thunks", [](Builder& b) { b.thunks.clear(); }},
      {"nested over 64",
       [](Builder& b) {
         for (int64_t i = 2; i < 66; ++i) b.thunk(ThunkKind::kSequence, {}, "", {i});
       }},
  };
  for (const auto& [phrase, damage] : cases) {
    Builder b = example();
    damage(b);
    EXPECT_MENTIONS(Runner().load(b.serialize()), phrase);
  }
}

TEST(Module, ChecksTheArraysOfACall) {
  Runner runner;
  ASSERT_EQ(runner.load(example().serialize()), "");
  Tensor<float> good({4}), shorter({3}), batch({2, 4}), out({4});
  Tensor<int32_t> integers({4});
  EXPECT_MENTIONS(runner.run({shorter}, {out}),
                  "operand 0 is float32[3], but the module expects float32[4]");
  EXPECT_MENTIONS(runner.run({integers}, {out}), "operand 0 is int32[4]");
  EXPECT_MENTIONS(runner.run({good}, {batch}), "result 0 is float32[2,4]");
  EXPECT_MENTIONS(runner.run({good, good}, {out}), "2 operands");
  EXPECT_EQ(out.values, std::vector<float>(4));
}

// With the checksum mended, the verifier alone must keep a changed module inside its arrays.
// The sanitizers are the judge.
TEST(Module, SurvivesRandomEdits) {
  const std::string module = golden("v1/moves.module");
  std::mt19937 random(1);
  int loaded = 0, refused = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string edited = module;
    for (unsigned edits = 1 + random() % 3; edits > 0; --edits) {
      edited[16 + random() % (edited.size() - 16)] =
          static_cast<char>(random() % 2 ? random() % 8 : random());
    }
    Runner runner;
    if (!runner.load(sealed(edited)).empty()) {
      ++refused;
      continue;
    }
    Tensor<float> x({4}), y({6}), updated({6}), fresh({4}), scratch({4});
    loaded += runner.run({x, y}, {updated, fresh, scratch}).empty();
  }
  EXPECT_GT(loaded, 100);
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace jaxsplice::test
