#include "ffi/foreign.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "ffi/xla_executor.h"

namespace jaxsplice::ffi {
namespace {

// XLA's view of a list of attributes, which must outlive it.
class Dictionary {
 public:
  explicit Dictionary(std::vector<Attribute>& attributes) {
    for (Attribute& item : attributes) {
      types_.push_back(item.type);
      names_.push_back(&spans_.emplace_back(XLA_FFI_ByteSpan{item.name.data(), item.name.size()}));
      values_.push_back(describe(item));
    }
    attrs_ = {XLA_FFI_Attrs_STRUCT_SIZE,
              nullptr,
              static_cast<int64_t>(types_.size()),
              types_.data(),
              names_.data(),
              values_.data()};
  }

  const XLA_FFI_Attrs& attrs() const { return attrs_; }

 private:
  void* describe(Attribute& item) {
    void* data = item.bytes.data();
    switch (item.type) {
      case XLA_FFI_AttrType_SCALAR: return &scalars_.emplace_back(XLA_FFI_Scalar{item.dtype, data});
      case XLA_FFI_AttrType_ARRAY:
        return &arrays_.emplace_back(
            XLA_FFI_Array{item.dtype, item.bytes.size() / runtime::dtype_size(item.dtype), data});
      case XLA_FFI_AttrType_DICTIONARY:
        return &inner_.emplace_back(std::make_unique<Dictionary>(item.items))->attrs_;
      default: return &spans_.emplace_back(XLA_FFI_ByteSpan{item.bytes.data(), item.bytes.size()});
    }
  }

  XLA_FFI_Attrs attrs_;
  std::vector<XLA_FFI_AttrType> types_;
  std::vector<XLA_FFI_ByteSpan*> names_;
  std::vector<void*> values_;
  std::deque<XLA_FFI_ByteSpan> spans_;
  std::deque<XLA_FFI_Scalar> scalars_;
  std::deque<XLA_FFI_Array> arrays_;
  std::vector<std::unique_ptr<Dictionary>> inner_;
};

// Stands in for XLA's future, on which only XLA could wait.
class Future {
 public:
  static XLA_FFI_Error* create(XLA_FFI_Future_Create_Args* args) {
    args->future = reinterpret_cast<XLA_FFI_Future*>(new Future);
    return nullptr;
  }

  static XLA_FFI_Error* finish(XLA_FFI_Future* raw, XLA_FFI_Error* error) {
    auto& future = *reinterpret_cast<Future*>(raw);
    const std::lock_guard lock(future.mutex_);
    future.error_ = error;
    future.done_ = true;
    future.finished_.notify_one();
    return nullptr;
  }

  static XLA_FFI_Error* wait(XLA_FFI_Future* raw) {
    const std::unique_ptr<Future> future(reinterpret_cast<Future*>(raw));
    std::unique_lock lock(future->mutex_);
    future->finished_.wait(lock, [&] { return future->done_; });
    return future->error_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable finished_;
  bool done_ = false;
  XLA_FFI_Error* error_ = nullptr;
};

// Remembers the code of each error that a handler makes, which older versions of XLA do not tell.
class Errors {
 public:
  static void intercept(XLA_FFI_Api& api) {
    all().create_ = std::exchange(api.XLA_FFI_Error_Create, create);
    all().destroy_ = std::exchange(api.XLA_FFI_Error_Destroy, destroy);
  }

  static XLA_FFI_Error* create(XLA_FFI_Error_Create_Args* args) {
    XLA_FFI_Error* error = all().create_(args);
    const std::lock_guard lock(all().mutex_);
    all().codes_[error] = args->errc;
    return error;
  }

  static XLA_FFI_Error_Code code_of(XLA_FFI_Error* error) {
    const std::lock_guard lock(all().mutex_);
    const auto found = all().codes_.find(error);
    return found == all().codes_.end() ? XLA_FFI_Error_Code_INTERNAL : found->second;
  }

 private:
  static Errors& all() {
    static auto* errors = new Errors;
    return *errors;
  }

  static void destroy(XLA_FFI_Error_Destroy_Args* args) {
    const std::lock_guard lock(all().mutex_);
    all().codes_.erase(args->error);
    all().destroy_(args);
  }

  XLA_FFI_Error_Create* create_;
  XLA_FFI_Error_Destroy* destroy_;
  std::mutex mutex_;
  std::map<XLA_FFI_Error*, XLA_FFI_Error_Code> codes_;
};

// XLA's functions, except that there is no state, and that work for the pool runs at once: the
// thread that would wait for it may be the pool's last. The copy has the size of the running XLA's
// table, and is never freed.
const XLA_FFI_Api* synchronous(const XLA_FFI_Api* xla) {
  static std::mutex mutex;
  static auto* copies = new std::map<const XLA_FFI_Api*, std::vector<char>>;
  const std::lock_guard lock(mutex);
  std::vector<char>& bytes = (*copies)[xla];
  if (bytes.empty()) {
    bytes.resize(std::max(xla->struct_size, sizeof *xla));
    std::memcpy(bytes.data(), xla, xla->struct_size);
    auto& api = *reinterpret_cast<XLA_FFI_Api*>(bytes.data());
    api.XLA_FFI_Future_Create = Future::create;
    api.XLA_FFI_Future_SetAvailable = [](XLA_FFI_Future_SetAvailable_Args* args) {
      return Future::finish(args->future, nullptr);
    };
    api.XLA_FFI_Future_SetError = [](XLA_FFI_Future_SetError_Args* args) {
      return Future::finish(args->future, args->error);
    };
    Errors::intercept(api);
    api.XLA_FFI_State_Get = [](XLA_FFI_State_Get_Args*) {
      XLA_FFI_Error_Create_Args args = {
          XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
          "it has state, which custom_call cannot keep. Use jax.ffi.ffi_call inside call_jax",
          XLA_FFI_Error_Code_UNIMPLEMENTED};
      return Errors::create(&args);
    };
    api.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) -> XLA_FFI_Error* {
      args->task(args->data);
      return nullptr;
    };
  }
  return reinterpret_cast<const XLA_FFI_Api*>(bytes.data());
}

// Newer versions of XLA also write the error's code, after the message.
std::string take_message(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  struct Args {
    size_t struct_size;
    void* extension_start;
    XLA_FFI_Error* error;
    const char* message;
    int64_t code;
  } args = {sizeof args, nullptr, error, "", 0};
  void (*read)(Args*);  // its name has changed too, but not its place
  std::memcpy(&read, &api.XLA_FFI_Error_Create + 1, sizeof read);
  read(&args);
  std::string message = args.message;
  succeeded(api, error);
  return message;
}

// A handler may count on the alignment of XLA's buffers, which a view into an array lacks. It gets
// a copy of such a view. An operand and a result that are the same memory share their copy.
class AlignedCopies {
 public:
  void* address_for(const runtime::Array& array, bool is_written) {
    if (reinterpret_cast<uintptr_t>(array.data) % kAlignment == 0) return array.data;
    const size_t bytes = array.bytes();
    for (Copy& copy : copies_) {
      if (copy.original != array.data || copy.bytes != bytes) continue;
      copy.is_written |= is_written;
      return copy.lines.get();
    }
    std::unique_ptr<Line[]> lines(new (std::nothrow) Line[bytes / kAlignment + 1]);
    if (lines == nullptr) {
      is_complete_ = false;
      return nullptr;
    }
    std::memcpy(lines.get(), array.data, bytes);
    return copies_.emplace_back(Copy{array.data, bytes, is_written, std::move(lines)}).lines.get();
  }

  // Whether there was memory for every copy.
  bool is_complete() const { return is_complete_; }

  void write_back() const {
    for (const Copy& copy : copies_) {
      if (copy.is_written) std::memcpy(copy.original, copy.lines.get(), copy.bytes);
    }
  }

 private:
  static constexpr size_t kAlignment = 64;
  struct alignas(kAlignment) Line {
    char bytes[kAlignment];
  };
  struct Copy {
    void* original;
    size_t bytes;
    bool is_written;
    std::unique_ptr<Line[]> lines;
  };

  std::vector<Copy> copies_;
  bool is_complete_ = true;
};

class ForeignCall final : public runtime::HostFunction {
 public:
  ForeignCall(std::string name, XLA_FFI_Handler* handler, std::vector<Attribute> attributes)
      : name_(std::move(name)),
        handler_(handler),
        attributes_(std::move(attributes)),
        dictionary_(attributes_) {}

  bool call(const runtime::Operand* operands, uint32_t num_arguments, uint32_t num_results,
            runtime::Execution& execution) override {
    const uint32_t count = num_arguments + num_results;
    if (count > kMaxBuffers) return execution.error.fail("a handler has too many buffers");
    XLA_FFI_Buffer buffers[kMaxBuffers];
    void* pointers[kMaxBuffers];
    XLA_FFI_ArgType argument_types[kMaxBuffers];
    XLA_FFI_RetType result_types[kMaxBuffers];
    AlignedCopies copies;
    for (uint32_t i = 0; i < count; ++i) {
      const runtime::Array array = operands[i].in(execution);
      buffers[i] = {XLA_FFI_Buffer_STRUCT_SIZE,
                    nullptr,
                    static_cast<XLA_FFI_DataType>(array.dtype),
                    copies.address_for(array, /*is_written=*/i >= num_arguments),
                    array.rank,
                    const_cast<int64_t*>(array.dims)};
      pointers[i] = &buffers[i];
      argument_types[i] = XLA_FFI_ArgType_BUFFER;
      result_types[i] = XLA_FFI_RetType_BUFFER;
    }
    if (!copies.is_complete()) {
      return execution.error.fail("there is no memory to align the arrays of '", name_.c_str(),
                                  "'");
    }
    XLA_FFI_CallFrame frame = static_cast<XlaExecutor&>(execution.executor).frame();
    frame.api = synchronous(frame.api);
    frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, num_arguments, argument_types, pointers};
    frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, num_results, result_types,
                  pointers + num_arguments};
    frame.attrs = dictionary_.attrs();
    frame.future = nullptr;
    XLA_FFI_Error* error = handler_(&frame);
    if (error == nullptr && frame.future != nullptr) error = Future::wait(frame.future);
    copies.write_back();
    if (error == nullptr) return true;
    const XLA_FFI_Error_Code code = Errors::code_of(error);
    execution.error.fail("the handler '", name_.c_str(),
                         "' failed: ", take_message(*frame.api, error).c_str());
    execution.error.set_code(code);
    return false;
  }

 private:
  static constexpr uint32_t kMaxBuffers = 256;

  std::string name_;
  XLA_FFI_Handler* handler_;
  std::vector<Attribute> attributes_;
  Dictionary dictionary_;
};

}  // namespace

host::FunctionPointer make_foreign_call(std::string name, XLA_FFI_Handler* handler,
                                        std::vector<Attribute> attributes) {
  return std::make_shared<ForeignCall>(std::move(name), handler, std::move(attributes));
}

}  // namespace jaxsplice::ffi
