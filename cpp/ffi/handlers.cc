#include "ffi/handlers.h"

#include <cstdio>
#include <exception>

#include "cuda/thunks.h"
#include "ffi/xla_executor.h"
#include "host/loaded_module.h"
#include "host/message.h"

namespace jaxsplice::ffi {

namespace {

XLA_FFI_TypeId cpu_state_type = {0}, cuda_state_type = {0};
XLA_FFI_TypeInfo state_type_info = {XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr, [](void* state) {
                                      delete static_cast<host::LoadedModule*>(state);
                                    }};

XLA_FFI_TypeId& state_type(Backend backend) {
  return backend == Backend::kCpu ? cpu_state_type : cuda_state_type;
}

// Calls with more arrays than this describe them on the heap.
constexpr int64_t kInlineArrays = 128;

XLA_FFI_Error* to_error(const XLA_FFI_CallFrame& frame, XLA_FFI_Error_Code code,
                        const std::string& message) {
  const std::string text = "jaxsplice: " + message;
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, text.c_str(),
                                    code};
  return frame.api->XLA_FFI_Error_Create(&args);
}

// On registration XLA calls each handler once, to ask what it is.
bool answers_query(const XLA_FFI_CallFrame& frame, Backend backend, XLA_FFI_TypeId state) {
  if (frame.extension_start == nullptr) return false;
  if (frame.extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata& metadata =
      *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          XLA_FFI_API_MINOR};
  metadata.traits = backend == Backend::kCudaGraph
                        ? uint32_t{XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE}
                        : 0;
  metadata.state_type_id = state;
  return true;
}

template <class T>
const T* find_attribute(const XLA_FFI_Attrs& attrs, std::string_view name, XLA_FFI_AttrType type) {
  for (int64_t i = 0; i < attrs.size; ++i) {
    if (std::string_view(attrs.names[i]->ptr, attrs.names[i]->len) == name &&
        attrs.types[i] == type)
      return static_cast<const T*>(attrs.attrs[i]);
  }
  return nullptr;
}

bool check_count(const XLA_FFI_Attrs& attrs, const char* name, int64_t expected,
                 runtime::Error& error) {
  const auto* scalar = find_attribute<XLA_FFI_Scalar>(attrs, name, XLA_FFI_AttrType_SCALAR);
  if (scalar != nullptr && scalar->dtype == XLA_FFI_DataType_S64 &&
      *static_cast<const int64_t*>(scalar->value) == expected) {
    return true;
  }
  return error.fail("the call's attribute '", name, "' must be the int64 ", expected,
                    ", as its module says");
}

std::unique_ptr<host::LoadedModule> load(const XLA_FFI_Attrs& attrs, Backend backend,
                                         runtime::Error& error) {
  const auto* bytes = find_attribute<XLA_FFI_ByteSpan>(attrs, "module", XLA_FFI_AttrType_STRING);
  if (bytes == nullptr) {
    error.fail("the call has no string attribute 'module'");
    return nullptr;
  }
  auto loaded =
      host::LoadedModule::load({bytes->ptr, bytes->len}, error,
                               backend == Backend::kCpu ? runtime::lower_thunk : cuda::lower);
  if (loaded == nullptr) return nullptr;
  const runtime::Module& module = loaded->program().module();
  if (!check_count(attrs, "num_aliased_outputs", module.count(format::Role::kAliased), error) ||
      !check_count(attrs, "num_scratch", module.count(format::Role::kScratch), error)) {
    return nullptr;
  }
  if (backend == Backend::kCudaGraph && !cuda::is_capturable(module)) {
    error.fail("the module has steps for the host, so it cannot be part of a CUDA graph");
    return nullptr;
  }
  return loaded;
}

// Tokens only order the call, so the module does not know of them.
uint32_t describe(void* const* buffers, int64_t count, runtime::Array* arrays) {
  uint32_t written = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(buffers[i]);
    if (buffer.dtype == XLA_FFI_DataType_TOKEN) continue;
    arrays[written++] = {buffer.data, buffer.dims, static_cast<uint32_t>(buffer.rank),
                         buffer.dtype};
  }
  return written;
}

enum class Stage { kInitialize, kExecute };

template <Stage At>
XLA_FFI_Error* run(const XLA_FFI_CallFrame& frame, const host::LoadedModule& module,
                   runtime::Executor& executor) {
  runtime::Array nearby[kInlineArrays];
  std::vector<runtime::Array> many;
  const int64_t count = frame.args.size + frame.rets.size;
  if (count > kInlineArrays) many.resize(static_cast<size_t>(count));
  runtime::Array* arrays = many.empty() ? nearby : many.data();
  const uint32_t num_operands = describe(frame.args.args, frame.args.size, arrays);
  const uint32_t num_results = describe(frame.rets.rets, frame.rets.size, arrays + num_operands);
  host::Message message;
  runtime::Execution execution = {arrays, executor, message};
  const runtime::Program& program = module.program();
  if constexpr (At == Stage::kExecute) {
    if (program.run(execution, num_operands, num_results)) return nullptr;
  } else if (program.check(execution, num_operands, num_results) && cuda::load(module, execution)) {
    return nullptr;
  }
  if (find_attribute<XLA_FFI_ByteSpan>(frame.attrs, "prints_failure", XLA_FFI_AttrType_STRING)) {
    std::fprintf(stderr, "jaxsplice: %s\n", message.text().c_str());
  }
  const int code = message.code().value_or(XLA_FFI_Error_Code_INTERNAL);
  return to_error(frame, static_cast<XLA_FFI_Error_Code>(code), message.text());
}

template <Stage At>
XLA_FFI_Error* run_on_gpu(const XLA_FFI_CallFrame& frame, const host::LoadedModule& module) {
  XLA_FFI_Stream_Get_Args args = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_Stream_Get(&args)) return error;
  host::Message message;
  cuda::Device* device = cuda::Device::current(message);
  if (args.stream == nullptr) message.fail("XLA gave the call no stream");
  if (device == nullptr || args.stream == nullptr)
    return to_error(frame, XLA_FFI_Error_Code_INTERNAL, message.text());
  cuda::StreamExecutor executor(*device, static_cast<cuda::Stream>(args.stream));
  return run<At>(frame, module, executor);
}

template <Backend On>
XLA_FFI_Error* instantiate(XLA_FFI_CallFrame* frame) try {
  if (answers_query(*frame, On, state_type(On))) return nullptr;
  host::Message message;
  std::unique_ptr<host::LoadedModule> loaded = load(frame->attrs, On, message);
  if (loaded == nullptr) {
    return to_error(*frame, XLA_FFI_Error_Code_INVALID_ARGUMENT, message.text());
  }
  XLA_FFI_State_Set_Args args = {XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr,         frame->ctx,
                                 XLA_FFI_ExecutionStage_INSTANTIATE, &state_type(On), loaded.get()};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_State_Set(&args)) return error;
  loaded.release();
  return nullptr;
} catch (const std::exception& error) {
  return to_error(*frame, XLA_FFI_Error_Code_INTERNAL, error.what());
}

template <Backend On, Stage At>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) try {
  if (answers_query(*frame, On, {0})) return nullptr;
  XLA_FFI_State_Get_Args args = {XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr,         frame->ctx,
                                 XLA_FFI_ExecutionStage_INSTANTIATE, &state_type(On), nullptr};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_State_Get(&args)) return error;
  const auto& module = *static_cast<const host::LoadedModule*>(args.state);
  if (On != Backend::kCpu) return run_on_gpu<At>(*frame, module);
  XlaExecutor executor(*frame);
  return run<At>(*frame, module, executor);
} catch (const std::exception& error) {
  return to_error(*frame, XLA_FFI_Error_Code_INTERNAL, error.what());
}

template <Backend On>
Handlers handlers_for() {
  return {instantiate<On>, On == Backend::kCpu ? nullptr : handle<On, Stage::kInitialize>,
          handle<On, Stage::kExecute>, &state_type(On), &state_type_info};
}

}  // namespace

Handlers handlers(Backend backend) {
  if (backend == Backend::kCpu) return handlers_for<Backend::kCpu>();
  return backend == Backend::kCuda ? handlers_for<Backend::kCuda>()
                                   : handlers_for<Backend::kCudaGraph>();
}

}  // namespace jaxsplice::ffi
