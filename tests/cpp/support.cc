#include "support.h"

#include <cstring>

namespace jaxsplice::test {
namespace {

uint32_t u32(size_t value) { return static_cast<uint32_t>(value); }

template <class Records>
void add_section(std::string& module, format::SectionKind kind, const Records& records) {
  module.resize((module.size() + 15) / 16 * 16);
  const format::Section section = {kind, sizeof records[0], u32(module.size()),
                                   u32(records.size())};
  const size_t place = sizeof(format::Header) + (static_cast<uint32_t>(kind) - 1) * sizeof section;
  module.replace(place, sizeof section, bytes_of(section));
  for (const auto& record : records) module += bytes_of(record);
}

}  // namespace

format::Range Builder::add_words(const Dims& values) {
  words.insert(words.end(), values.begin(), values.end());
  return {u32(words.size() - values.size()), u32(values.size())};
}

format::Range Builder::add_bytes(const std::string& text) {
  bytes.resize((bytes.size() + 15) / 16 * 16);
  bytes += text;
  return {u32(bytes.size() - text.size()), u32(text.size())};
}

uint32_t Builder::buffer(Role role, uint8_t dtype, const Dims& dims, bool batched) {
  buffers.push_back({role, dtype, batched, format::kNone, add_words(dims), {}});
  return u32(buffers.size() - 1);
}

format::Slice Builder::whole(uint32_t index) const {
  return {index, buffers[index].dtype, format::kSliceWhole, 0, {}, 0, 0, 0};
}

format::Slice Builder::part(uint32_t index, uint64_t offset, const Dims& dims) {
  return {index, buffers[index].dtype, 0, 0, add_words(dims), offset, 0, 0};
}

int64_t Builder::thunk(ThunkKind kind, const std::vector<format::Slice>& used,
                       const std::string& payload, const Dims& children) {
  const format::Range range = {u32(slices.size()), u32(used.size())};
  slices.insert(slices.end(), used.begin(), used.end());
  thunks.push_back({kind, 0, 0, 0, range, add_words(children), add_bytes(payload)});
  return static_cast<int64_t>(thunks.size() - 1);
}

std::string Builder::serialize() const {
  using Kind = format::SectionKind;
  std::string module(sizeof(format::Header) + 7 * sizeof(format::Section), '\0');
  add_section(module, Kind::kBuffers, buffers);
  add_section(module, Kind::kSlices, slices);
  add_section(module, Kind::kThunks, thunks);
  add_section(module, Kind::kImages, images);
  add_section(module, Kind::kCallbacks, callbacks);
  add_section(module, Kind::kWords, words);
  add_section(module, Kind::kBytes, bytes);
  format::Header header = {{}, format::kVersion, 0, 0, u32(module.size()), 7, 0};
  std::memcpy(header.magic, format::kMagic, sizeof header.magic);
  return sealed(module.replace(0, sizeof header, bytes_of(header)));
}

std::string sealed(std::string module) {
  const uint32_t checksum = runtime::crc32(module.data() + 16, module.size() - 16);
  return module.replace(offsetof(format::Header, checksum), 4, bytes_of(checksum));
}

Threads::~Threads() {
  for (std::thread& thread : started_) thread.join();
  for (auto [work, data] : waiting_) work(data);
}

bool Threads::schedule(void (*work)(void*), void* data) {
  const std::lock_guard lock(mutex_);
  if (stalled_) {
    waiting_.emplace_back(work, data);
  } else {
    started_.emplace_back(work, data);
  }
  return true;
}

std::string Runner::load(const std::string& module) {
  memory_.emplace_back(module.begin(), module.end());
  host::Message message;
  const bool loaded = program_.load(memory_.back().data(), module.size(), *this, message);
  EXPECT_EQ(loaded, message.text().empty());
  return message.text();
}

std::string Runner::run(std::vector<runtime::Array> operands,
                        const std::vector<runtime::Array>& results, int threads) {
  Threads executor(threads);
  return run(std::move(operands), results, executor);
}

std::string Runner::run(std::vector<runtime::Array> operands,
                        const std::vector<runtime::Array>& results, runtime::Executor& executor) {
  const uint32_t num_operands = u32(operands.size());
  operands.insert(operands.end(), results.begin(), results.end());
  host::Message message;
  runtime::Execution execution = {operands.data(), executor, message};
  const bool ran = program_.run(execution, num_operands, u32(results.size()));
  EXPECT_EQ(ran, message.text().empty());
  return message.text();
}

void* Runner::allocate(size_t bytes) { return memory_.emplace_back(bytes).data(); }

const jaxsplice_library* Runner::find_image(const runtime::Module&, const format::Image&,
                                            runtime::Error&) {
  return jaxsplice_get_library();
}

runtime::HostFunction* Runner::find_callback(const runtime::Module&, const format::Callback&,
                                             runtime::Error& error) {
  if (function == nullptr) error.fail("the test has no function");
  return function;
}

}  // namespace jaxsplice::test
