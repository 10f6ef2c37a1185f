// Devices and the cache of plans for them.
#pragma once
#include <dtensor/runtime/detail/devices.hpp>

namespace dtensor {

/// Running totals since the runtime was made.
struct Stats {
  /// Bytes that devices received from other devices. It is logical, and so the same on every backend.
  std::int64_t bytes_moved = 0;
  std::int64_t plans_built = 0;
  std::int64_t plans_cached = 0;
  /// By device: bytes in live tensors and running calls. A shared buffer counts for each of its holders.
  std::vector<std::int64_t> bytes_held{};
  /// By device: the most that `bytes_held` has been since `reset_peak_bytes`.
  std::vector<std::int64_t> peak_bytes{};
  /// An estimate of the host memory that the cached plans take.
  std::int64_t plan_bytes = 0;
  /// Freed buffers that this process keeps for reuse, at most `max_pooled_bytes`.
  std::int64_t pooled_bytes = 0;
  /// Working memory that the backend holds in this process for its kernels.
  std::int64_t scratch_bytes = 0;
};

std::string to_string(const Stats& stats);

namespace detail {

class Engine;
using EnginePtr = std::shared_ptr<Engine>;

/// Returns `options`. Throws Error if one is out of range.
const RuntimeOptions& checked(const RuntimeOptions& options);

/// What every `Runtime` is, whatever its backend.
class AnyRuntime {
 public:
  explicit AnyRuntime(EnginePtr engine) : engine_(std::move(engine)) {}

  [[nodiscard]] int device_count() const;
  /// Whether a device is in this process.
  [[nodiscard]] bool is_local(DeviceId device) const;
  /// Which of the processes that share the devices this is, from 0. Under MPI, its rank.
  [[nodiscard]] int process_index() const;
  [[nodiscard]] int process_count() const;
  [[nodiscard]] Stats stats() const;
  /// The figures by which it plans.
  [[nodiscard]] const Machine& machine() const;
  /// Lowers each device's peak to what it holds now.
  void reset_peak_bytes() const;
  /// Waits for all devices, those of other processes too. Throws Error for a fault in work that was still queued.
  void synchronize() const;

  friend const EnginePtr& engine_of(const AnyRuntime& runtime) { return runtime.engine_; }
  friend bool operator==(const AnyRuntime&, const AnyRuntime&) = default;

 protected:
  AnyRuntime(const RuntimeOptions& options, std::unique_ptr<Devices> devices);
  [[nodiscard]] Devices& devices() const;

 private:
  EnginePtr engine_;
};

/// "runtime of 6 devices".
std::string to_string(const AnyRuntime& runtime);

}  // namespace detail

/// A handle: copies share the devices and the cache, and tensors keep them alive. Safe to use from several threads.
template <Backend B>
class Runtime : public detail::AnyRuntime {
  enum class NoOptions : std::uint8_t {};

 public:
  /// Throws Error if an option is out of range or the devices cannot be had.
  explicit Runtime(const RuntimeOptions& options)
      : AnyRuntime(options, std::make_unique<detail::DevicesOf<B>>(detail::checked(options))) {}
  Runtime() : Runtime(RuntimeOptions{}) {}
  /// For `Runtime({})`, whose braces could else be options or a runtime to copy.
  explicit Runtime(NoOptions /*none*/) : Runtime() {}

  /// For a backend with options of its own.
  template <class Self = B>
  Runtime(const RuntimeOptions& options, const typename Self::Options& backend_options)
      : AnyRuntime(options, std::make_unique<detail::DevicesOf<B>>(detail::checked(options), backend_options)) {}

  template <std::same_as<detail::EnginePtr> Engine>
  explicit Runtime(Engine engine) : AnyRuntime(std::move(engine)) {}

  [[nodiscard]] B& backend() const { return static_cast<detail::DevicesOf<B>&>(devices()).backend; }
};

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::Stats);
DTENSOR_FORMATTER_FOR_EACH(dtensor::Runtime);
