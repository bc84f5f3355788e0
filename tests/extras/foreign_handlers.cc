// Handlers as a user of jax.ffi writes them.
#include <memory>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Scale,
    [](float factor, std::string_view how, ffi::Span<const int32_t> offsets, ffi::Dictionary more, Floats x,
       ffi::Result<Floats> y) {
      if (how != "up") return ffi::Error::InvalidArgument("it can only go up, not " + std::string(how));
      for (size_t i = 0; i < x.element_count(); i++)
        y->typed_data()[i] = factor * x.typed_data()[i] + offsets[i % offsets.size()] + *more.get<bool>("one");
      return ffi::Error::Success();
    },
    ffi::Ffi::Bind()
        .Attr<float>("factor")
        .Attr<std::string_view>("how")
        .Attr<ffi::Span<const int32_t>>("offsets")
        .Attr<ffi::Dictionary>("more")
        .Arg<Floats>()
        .Ret<Floats>());

// Adds each element's place in memory to what the result already holds, on another thread.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    AddPlaces,
    [](ffi::ThreadPool pool, Floats x, ffi::Result<Floats> y) {
      ffi::Promise promise;
      ffi::Future future(promise);
      pool.Schedule([promise, y = *y]() mutable {
        for (size_t i = 0; i < y.element_count(); i++) y.typed_data()[i] += i;
        promise.SetAvailable();
      });
      return future;
    },
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Ret<Floats>());

// It asks what only later versions of the interface can.
#if XLA_FFI_API_MINOR >= 6
using Device = ffi::LogicalDeviceInfo;
static int replicas(Device device) { return device.replica_count; }
#else
using Device = ffi::DeviceOrdinal;
static int replicas(int32_t ordinal) { return ordinal + 1; }
#endif

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    CountReplicas,
    [](auto device, ffi::Result<Floats> y) {
      *y->typed_data() = replicas(device);
      return ffi::Error::Success();
    },
    ffi::Ffi::Bind().Ctx<Device>().Ret<Floats>());

struct Counter {
  static ffi::TypeId id;
  float next;
};
ffi::TypeId Counter::id = {1};

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    StartCounting, [](float start) -> ffi::ErrorOr<std::unique_ptr<Counter>> { return std::make_unique<Counter>(Counter{start}); },
    ffi::Ffi::BindInstantiate().Attr<float>("start"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Count,
    [](Counter *counter, ffi::Result<Floats> y) {
      *y->typed_data() = counter->next++;
      return ffi::Error::Success();
    },
    ffi::Ffi::Bind().Ctx<ffi::State<Counter>>().Ret<Floats>());
