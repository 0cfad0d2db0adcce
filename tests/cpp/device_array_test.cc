#include "jaxsplice/device_array.h"

#include <cstdlib>
#include <map>
#include <numeric>

#include "support.h"

namespace jaxsplice::test {
namespace {

// Has room for a number of blocks, and expects all of them back.
struct Memory {
  ~Memory() { EXPECT_TRUE(blocks.empty()); }

  Allocator allocator() {
    return {[](void* user, Scope scope, size_t bytes, size_t alignment) -> void* {
              Memory& self = *static_cast<Memory*>(user);
              void* block = nullptr;
              if (self.blocks.size() == self.room || posix_memalign(&block, alignment, bytes)) {
                return nullptr;
              }
              self.blocks[block] = scope;
              return block;
            },
            [](void* user, Scope scope, void* block) {
              EXPECT_EQ(static_cast<Memory*>(user)->blocks.extract(block).mapped(), scope);
              std::free(block);
            },
            this};
  }

  size_t room = 100;
  std::map<const void*, Scope> blocks;
};

TEST(DeviceArray, HasOneLogicalViewInEveryLayout) {
  std::vector<int> values(24), back(24);
  std::iota(values.begin(), values.end(), 0);
  for (const auto& [separators, rows] :
       {std::pair<AxisSeparators, size_t>{{}, 1}, {{1}, 2}, {{2}, 6}}) {
    Memory memory;
    DeviceArray<int, 3> array;
    ASSERT_EQ(array.create({2, 3, 4}, separators, Scope::kVtcm, memory.allocator()), nullptr);
    EXPECT_EQ(array.num_rows(), rows);
    EXPECT_EQ(array.physical_rank(), rows == 1 ? 1 : 2);
    EXPECT_EQ(memory.blocks.at(array.rows()[rows - 1]), Scope::kVtcm);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(array.rows()[rows - 1]) % 128, 0u);
    array.copy_from(values.data());
    EXPECT_EQ(array(1, 2, 1), 21);
    EXPECT_EQ(array[13], 13);
    EXPECT_EQ((array.view<In, 1>(4)[3]), 19);
    EXPECT_EQ(array.view<InOut>().size(), rows == 1 ? 24 : 0);
    array.copy_to(back.data());
    EXPECT_EQ(back, values);
  }
}

TEST(DeviceArray, HoldsNothingAfterAFailure) {
  Memory memory;
  memory.room = 3;
  DeviceArray<float, 2> array;
  const auto create = [&](int64_t rows, AxisSeparators separators) {
    const char* error = array.create({rows, 8}, separators, Scope::kGlobal, memory.allocator());
    EXPECT_TRUE(memory.blocks.empty() && array.size() == 0);
    return std::string(error ? error : "");
  };
  EXPECT_MENTIONS(create(3, {1}), "no room");
  EXPECT_MENTIONS(create(3, {2}), "between two axes");
  EXPECT_MENTIONS(create(3, {1, 1}), "one separator at most");
  EXPECT_MENTIONS(create(-1, {}), "negative");
  EXPECT_MENTIONS(create(INT64_MAX, {}), "too large");
  EXPECT_EQ(create(0, {1}), "");
}

}  // namespace
}  // namespace jaxsplice::test
