// A function traced and planned for one kind of call.
#pragma once
#include <dtensor/function/detail/bounds.hpp>
#include <dtensor/function/detail/captures.hpp>

namespace dtensor::detail {

struct FunctionState {
  /// Without `owns_plans` they stay cached, and so must hold no tensor.
  FunctionState(EnginePtr runtime, Fingerprint name, bool owns, CompileOptions requested = {})
      : engine(std::move(runtime)),
        identity(name),
        owns_plans(owns),
        options(std::move(requested)),
        sizes(options.max_cached_sizes, engine->options().max_plan_bytes / 4, engine->plan_bytes()) {}
  FunctionState(const FunctionState&) = delete;
  FunctionState& operator=(const FunctionState&) = delete;
  ~FunctionState() {
    if (owns_plans) engine->cache().erase_owned(this);
  }

  EnginePtr engine;
  Fingerprint identity;
  bool owns_plans;
  CompileOptions options;
  /// The plans at the bounds, cut down to the sizes of recent calls.
  PlanCache sizes;

  /// Guards the rest.
  std::mutex mutex;
  std::vector<SizeBounds> bounds;
  /// The operands whose values have shaped some trace, and so are part of the key. Ascending.
  std::vector<int> folded;
  /// By the key of a call. They outlast their plans.
  std::unordered_map<Fingerprint, FirstTrace> first_traces;
  std::shared_ptr<const Captures> last_captures;
};

/// How to run a trace's plan for a later call.
struct TracedCall {
  /// Keeps nothing of the call that was traced but what the function captured.
  TracedCall(const Trace& trace, ExecutablePtr plan, const CallResult& result);

  /// Null if this call's variables are not as tracing found them: in type, or in which of them are the same one.
  [[nodiscard]] std::optional<AnyTensors> run(const EnginePtr& engine, const CallInputs& call) const;

  /// Whether `run` would not return null.
  [[nodiscard]] bool accepts(const CallInputs& call) const;

  ExecutablePtr executable;
  std::vector<Trace::Input> inputs;
  std::vector<Scalar> scalars;
  std::vector<int> scalar_operands;
  std::vector<Trace::Variable> variables;
  std::vector<int> folded;
  std::vector<backend::HostFunction> host_functions;
  Fingerprint outline;
  std::shared_ptr<const void> result_tree;
  /// For each result, what `shape_of` knew of it.
  std::vector<std::shared_ptr<const KnownValue>> known;
};

/// Runs `body` into `trace`, on stand-ins for the call's operands and variables. `results` gets what it returns.
CallResult trace_body(Trace& trace, const CallInputs& inputs, FunctionBody body, Values& results);

/// Likewise, with the results laid out as the function's options ask.
CallResult trace_with_options(const FunctionState& function, Trace& trace, const CallInputs& inputs, FunctionBody body,
                              Values& results);

/// The request for the `results` of a function's trace.
PlanRequest request_of(const FunctionState& function, Trace& trace, ValueSpan results);

/// The key of a call. Throws Error for a tensor that is traced or of another runtime.
Fingerprint call_key(FunctionState& function, const CallInputs& inputs);

/// Traces, plans and caches the function for these inputs, whose tensors need no data. If it calls the same ops as
/// `guide`, its plan at the bounds, it follows that. Throws Error if it was traced for them before, and has changed in
/// a way that cannot be undone.
std::shared_ptr<const TracedCall> trace_function(FunctionState& function, const CallInputs& inputs, FunctionBody body,
                                                 const TracedCall* guide = nullptr,
                                                 const Restoration& restoration = {});

/// What a call with these inputs would run. Placeholders with dynamic sizes set bounds for later calls.
std::shared_ptr<const TracedCall> plan_function(FunctionState& function, const CallInputs& inputs, FunctionBody body);

/// Runs a trace that will not be called again. Its plan is cached under the fingerprint of its graph.
AnyTensors run_trace(Trace& trace, ValueSpan results);

/// The trace that a transform works in: the active one, or else one of its own, which `finish` runs.
class TransformScope {
 public:
  explicit TransformScope(const EnginePtr& engine) : trace_(Trace::active(engine)) {
    if (trace_ != nullptr) return;
    scope_.emplace(trace_ = &own_.emplace(engine, true));
    trace_->merges_numbers = engine->options().reproducible;
  }
  /// Goes on with a copy of a trace that has ended.
  explicit TransformScope(const Trace& ended) : trace_(&own_.emplace(ended)) { scope_.emplace(trace_); }

  [[nodiscard]] Trace& trace() const { return *trace_; }
  [[nodiscard]] bool is_eager() const { return own_.has_value(); }

  AnyTensors finish(ValueSpan values) {
    scope_.reset();
    return is_eager() ? run_trace(*own_, values) : trace_->wrap_all(values);
  }

 private:
  std::optional<Trace> own_;
  Trace* trace_;
  std::optional<TraceScope> scope_;
};

}  // namespace dtensor::detail
