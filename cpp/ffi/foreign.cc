#include "ffi/foreign.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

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
    static XLA_FFI_Error_Create* create_error;
    create_error = xla->XLA_FFI_Error_Create;
    api.XLA_FFI_State_Get = [](XLA_FFI_State_Get_Args*) {
      XLA_FFI_Error_Create_Args args = {
          XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
          "it has state, which custom_call cannot keep. Use jax.ffi.ffi_call inside call_jax",
          XLA_FFI_Error_Code_UNIMPLEMENTED};
      return create_error(&args);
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
    for (uint32_t i = 0; i < count; ++i) {
      const runtime::Array array = operands[i].in(execution);
      buffers[i] = {XLA_FFI_Buffer_STRUCT_SIZE,
                    nullptr,
                    static_cast<XLA_FFI_DataType>(array.dtype),
                    array.data,
                    array.rank,
                    const_cast<int64_t*>(array.dims)};
      pointers[i] = &buffers[i];
      argument_types[i] = XLA_FFI_ArgType_BUFFER;
      result_types[i] = XLA_FFI_RetType_BUFFER;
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
    return error == nullptr ||
           execution.error.fail("the handler '", name_.c_str(),
                                "' failed: ", take_message(*frame.api, error).c_str());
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
