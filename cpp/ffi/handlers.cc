#include "ffi/handlers.h"

#include <cstdio>
#include <exception>
#include <system_error>
#include <thread>

#include "cuda/thunks.h"
#include "ffi/meeting.h"
#include "ffi/padding.h"
#include "ffi/xla_executor.h"
#include "host/loaded_module.h"
#include "host/message.h"

namespace jaxsplice::ffi {

namespace {

// What one call in an executable keeps from its attributes. All devices share it.
struct CallSite {
  std::unique_ptr<host::LoadedModule> module;
  WholeBatch batch;             // it has no axes unless XLA might pad the call's arrays
  int64_t meeting_devices = 0;  // none unless every device makes the call equally often
  bool prints_failure = false;
};

XLA_FFI_TypeId cpu_state_type = {0}, cuda_state_type = {0};
XLA_FFI_TypeInfo state_type_info = {XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                    [](void* state) { delete static_cast<CallSite*>(state); }};

XLA_FFI_TypeId& state_type(Backend backend) {
  return backend == Backend::kCpu ? cpu_state_type : cuda_state_type;
}

// Calls with more arrays than this describe them on the heap.
constexpr int64_t kInlineArrays = 128;

XLA_FFI_Error* to_error(const XLA_FFI_Api& api, const Failure& failure) {
  const std::string text = "jaxsplice: " + failure.message;
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, text.c_str(),
                                    static_cast<XLA_FFI_Error_Code>(failure.code)};
  return api.XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error* to_error(const XLA_FFI_CallFrame& frame, const Outcome& outcome) {
  return outcome ? to_error(*frame.api, *outcome) : nullptr;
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

std::optional<int64_t> find_integer(const XLA_FFI_Attrs& attrs, std::string_view name) {
  const auto* scalar = find_attribute<XLA_FFI_Scalar>(attrs, name, XLA_FFI_AttrType_SCALAR);
  if (scalar == nullptr || scalar->dtype != XLA_FFI_DataType_S64) return std::nullopt;
  return *static_cast<const int64_t*>(scalar->value);
}

bool check_count(const XLA_FFI_Attrs& attrs, const char* name, int64_t expected,
                 runtime::Error& error) {
  if (find_integer(attrs, name) == expected) return true;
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

bool read_batch(const XLA_FFI_Attrs& attrs, WholeBatch& batch, runtime::Error& error) {
  const auto* sizes = find_attribute<XLA_FFI_Array>(attrs, "batch", XLA_FFI_AttrType_ARRAY);
  if (sizes == nullptr) return true;
  if (sizes->dtype != XLA_FFI_DataType_S64) {
    return error.fail("the call's attribute 'batch' must be an array of int64");
  }
  const auto* first = static_cast<const int64_t*>(sizes->data);
  batch = {Extents(first, first + sizes->size), find_integer(attrs, "batch_devices").value_or(0)};
  return batch.devices > 0 || error.fail("the call has a 'batch', but no 'batch_devices'");
}

std::unique_ptr<CallSite> make_site(const XLA_FFI_Attrs& attrs, Backend backend,
                                    runtime::Error& error) {
  auto site = std::make_unique<CallSite>();
  site->module = load(attrs, backend, error);
  if (site->module == nullptr || !read_batch(attrs, site->batch, error)) return nullptr;
  site->meeting_devices = find_integer(attrs, "meeting_devices").value_or(0);
  site->prints_failure =
      find_attribute<XLA_FFI_ByteSpan>(attrs, "prints_failure", XLA_FFI_AttrType_STRING) != nullptr;
  return site;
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

bool check_coordinates(const CallSite& site, const runtime::Array& coordinates,
                       runtime::Execution& execution) {
  const runtime::Program& program = site.module->program();
  const size_t axes = site.batch.sizes.size();
  const auto has_batch = [&](const runtime::Array& array) {
    return array.rank >= axes && std::count(array.dims, array.dims + axes, 0) == 0;
  };
  const runtime::Array* end = execution.buffers + program.num_operands() + program.num_results();
  const bool fits = coordinates.dtype == JAXSPLICE_INT32 && coordinates.rank == axes + 1 &&
                    coordinates.dims[axes] == static_cast<int64_t>(axes) &&
                    program.num_results() > 0 && has_batch(coordinates) &&
                    std::all_of(execution.buffers, end, has_batch);
  return fits || execution.error.fail("the call's arrays do not have the axes of its 'batch'");
}

// Runs the module on the real elements of arrays that may hold padding.
template <Backend On>
bool run_unpadded(const CallSite& site, const runtime::Array& coordinates,
                  runtime::Execution& execution) {
  if (!check_coordinates(site, coordinates, execution)) return false;
  const runtime::Program& program = site.module->program();
  const int64_t* held = execution.buffers[program.num_operands()].dims;
  if (!site.batch.may_be_padded(held)) {
    return program.run(execution, program.num_operands(), program.num_results());
  }
  const auto call = [&](const void* first) {
    return PaddedCall(
        program, execution,
        site.batch.real_extents(held, coordinates.dims, static_cast<const int32_t*>(first)));
  };
  if constexpr (On == Backend::kCpu) {
    return call(coordinates.data).run_compacted();
  } else {
    const runtime::Array first = {coordinates.data, coordinates.dims + coordinates.rank - 1, 1,
                                  coordinates.dtype};
    const auto fetched = cuda::StreamExecutor::of(execution).fetch(first, execution.error);
    return fetched && call(fetched->data).run_block_by_block();
  }
}

template <Backend On, Stage At>
bool run_module(const XLA_FFI_CallFrame& frame, const CallSite& site, runtime::Executor& executor,
                runtime::Error& error) {
  runtime::Array nearby[kInlineArrays];
  std::vector<runtime::Array> many;
  const int64_t count = frame.args.size + frame.rets.size;
  if (count > kInlineArrays) many.resize(static_cast<size_t>(count));
  runtime::Array* arrays = many.empty() ? nearby : many.data();
  uint32_t num_operands = describe(frame.args.args, frame.args.size, arrays);
  const uint32_t num_results = describe(frame.rets.rets, frame.rets.size, arrays + num_operands);
  // The coordinates are the call's second operand, and the module does not know of them.
  const runtime::Array* coordinates = nullptr;
  if (!site.batch.sizes.empty() && num_operands >= 2) {
    std::swap(arrays[0], arrays[1]);
    coordinates = arrays++;
    --num_operands;
  }
  runtime::Execution execution = {arrays, executor, error};
  const runtime::Program& program = site.module->program();
  std::vector<host::ObjectPointer> borrowed;
  if (!site.module->borrow(borrowed, error)) return false;
  if constexpr (At == Stage::kInitialize) {
    return program.check(execution, num_operands, num_results) &&
           cuda::load(*site.module, execution);
  } else {
    if (coordinates == nullptr) return program.run(execution, num_operands, num_results);
    return program.check(execution, num_operands, num_results) &&
           run_unpadded<On>(site, *coordinates, execution);
  }
}

template <Backend On, Stage At>
Outcome run(const XLA_FFI_CallFrame& frame, const CallSite& site, runtime::Executor& executor) try {
  host::Message message;
  if (run_module<On, At>(frame, site, executor, message)) return std::nullopt;
  if (site.prints_failure) std::fprintf(stderr, "jaxsplice: %s\n", message.text().c_str());
  return Failure{message.code().value_or(XLA_FFI_Error_Code_INTERNAL), message.text()};
} catch (const std::exception& error) {
  return Failure{XLA_FFI_Error_Code_INTERNAL, error.what()};
}

template <Backend On, Stage At>
XLA_FFI_Error* run_on_gpu(const XLA_FFI_CallFrame& frame, const CallSite& site) {
  XLA_FFI_Stream_Get_Args args = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_Stream_Get(&args)) return error;
  host::Message message;
  cuda::Device* device = cuda::Device::current(message);
  if (args.stream == nullptr) message.fail("XLA gave the call no stream");
  if (device == nullptr || args.stream == nullptr)
    return to_error(*frame.api, {XLA_FFI_Error_Code_INTERNAL, message.text()});
  cuda::StreamExecutor executor(*device, static_cast<cuda::Stream>(args.stream));
  return to_error(frame, run<On, At>(frame, site, executor));
}

// Gives the device's thread back to XLA, and ends the call once the meeting is over. XLA may go on
// with the device's program on the thread that completes the future, so each device gets its own.
XLA_FFI_Error* finish_later(XLA_FFI_CallFrame& frame, std::shared_ptr<Meeting> meeting,
                            Outcome own) {
  XLA_FFI_Future_Create_Args created = {XLA_FFI_Future_Create_Args_STRUCT_SIZE, nullptr, nullptr};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_Future_Create(&created)) return error;
  frame.future = created.future;
  const auto finish = [api = frame.api, future = created.future, meeting, own] {
    const Outcome shared = meeting->wait();
    if (const Outcome& outcome = own ? own : shared) {
      XLA_FFI_Future_SetError_Args args = {XLA_FFI_Future_SetError_Args_STRUCT_SIZE, nullptr,
                                           future, to_error(*api, *outcome)};
      succeeded(*api, api->XLA_FFI_Future_SetError(&args));
    } else {
      XLA_FFI_Future_SetAvailable_Args args = {XLA_FFI_Future_SetAvailable_Args_STRUCT_SIZE,
                                               nullptr, future};
      succeeded(*api, api->XLA_FFI_Future_SetAvailable(&args));
    }
  };
  try {
    std::thread(finish).detach();
  } catch (const std::system_error&) {
    finish();
  }
  return nullptr;
}

XLA_FFI_Error* run_on_cpu(XLA_FFI_CallFrame& frame, const CallSite& site) {
  XlaExecutor executor(frame);
  const std::shared_ptr<Meeting> meeting =
      site.meeting_devices > 1 ? Meeting::enter(&site, executor.run_id(), executor.device_ordinal(),
                                                site.meeting_devices)
                               : nullptr;
  const Outcome outcome = run<Backend::kCpu, Stage::kExecute>(frame, site, executor);
  if (meeting == nullptr) {
    if (outcome && site.prints_failure) Meeting::call_off(executor.run_id(), *outcome);
    return to_error(frame, outcome);
  }
  meeting->arrive(outcome);
  return !outcome && meeting->wait_briefly() ? nullptr : finish_later(frame, meeting, outcome);
}

template <Backend On>
XLA_FFI_Error* instantiate(XLA_FFI_CallFrame* frame) try {
  if (answers_query(*frame, On, state_type(On))) return nullptr;
  host::Message message;
  std::unique_ptr<CallSite> site = make_site(frame->attrs, On, message);
  if (site == nullptr) {
    return to_error(*frame->api, {XLA_FFI_Error_Code_INVALID_ARGUMENT, message.text()});
  }
  XLA_FFI_State_Set_Args args = {XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr,         frame->ctx,
                                 XLA_FFI_ExecutionStage_INSTANTIATE, &state_type(On), site.get()};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_State_Set(&args)) return error;
  site.release();
  return nullptr;
} catch (const std::exception& error) {
  return to_error(*frame->api, {XLA_FFI_Error_Code_INTERNAL, error.what()});
}

template <Backend On, Stage At>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) try {
  if (answers_query(*frame, On, {0})) return nullptr;
  XLA_FFI_State_Get_Args args = {XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr,         frame->ctx,
                                 XLA_FFI_ExecutionStage_INSTANTIATE, &state_type(On), nullptr};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_State_Get(&args)) return error;
  const auto& site = *static_cast<const CallSite*>(args.state);
  if constexpr (On == Backend::kCpu) {
    return run_on_cpu(*frame, site);
  } else {
    return run_on_gpu<On, At>(*frame, site);
  }
} catch (const std::exception& error) {
  return to_error(*frame->api, {XLA_FFI_Error_Code_INTERNAL, error.what()});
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
