// The search for the fastest plan within a memory limit. A price on memory makes the chooser split further, and a
// budget for temporaries makes steps repeat. Both come from fixed ladders, so that the least need does not depend on
// the limit.
#pragma once
#include <dtensor/plan/recompute.hpp>
#include <dtensor/plan/stages.hpp>

namespace dtensor::detail {

struct Attempt {
  Plan plan;
  double seconds;
  std::int64_t peak = 0;

  Attempt(Plan finished, Stopwatch& watch) : plan(std::move(finished)), seconds(watch.seconds(plan)) {
    for (const auto& [device, bytes] : peak_bytes(plan)) peak = std::max(peak, bytes);
  }

  [[nodiscard]] double seconds_per_byte() const {
    return seconds / static_cast<double>(std::max<std::int64_t>(peak, 1));
  }

  /// What no repeating of steps can free.
  [[nodiscard]] std::int64_t floor() const {
    std::int64_t workspaces = 0;
    for (const Workspace& workspace : plan.workspaces) workspaces = saturating_add(workspaces, workspace.bytes);
    return peak - std::min(peak, workspaces);
  }
};

/// The steps of one choice, and the plan that repeats none of them.
struct Rung {
  Plan draft;
  Attempt whole;

  Rung(Stages& stages, const PlanRequest& request, const ChoiceOptions& options = {})
      : draft(stages.draft(stages.choose(request, options), request)),
        whole(stages.finish(draft, request), stages.watch) {}
};

/// None if a strict scope refuses it: a search goes on with others.
inline std::optional<Rung> allowed_rung(Stages& stages, const PlanRequest& request, const ChoiceOptions& options = {}) {
  try {
    return Rung(stages, request, options);
  } catch (const Error&) {
    if (!request.strict) throw;
    return std::nullopt;
  }
}

/// Prices of memory, as shares of a plan's seconds for all of its bytes.
inline std::span<const double> memory_prices(const Stages& stages) {
  static constexpr double fine[] = {1.0 / 16, 1.0 / 2, 4, 64, 1e5};
  static constexpr double coarse[] = {1.0 / 2, 4, 64};
  return stages.is_large() ? std::span<const double>(coarse) : fine;
}

class Fitter {
 public:
  Fitter(Stages& stages, const PlanRequest& request)
      : stages_(stages), request_(request), limit_(request.memory_limit.value()) {}

  /// The fastest that fits, from the `plain` rung on. If none does, the smallest if `insists`, and else any.
  Attempt run(Rung plain, bool insists) && {
    const double unit = plain.whole.seconds_per_byte();
    add_rung(std::move(plain));
    for (const double price : memory_prices(stages_)) {
      if (best_) break;
      if (auto rung = allowed_rung(stages_, request_, {.splits_anywhere = true, .memory_price = price * unit}))
        add_rung(std::move(*rung));
    }
    for (const Rung& rung : rungs_) {
      if (rung.whole.peak > limit_ && rung.whole.floor() < limit_ && (!best_ || rung.whole.seconds < best_->seconds))
        bisect(rung);
    }
    for (auto rung = rungs_.rbegin(); !best_ && rung != rungs_.rend(); ++rung) {
      const int stride = stages_.is_large() ? notches / 2 : 1;
      for (int notch = stride; notch <= notches && rung->whole.floor() < (insists ? least_->peak : limit_);
           notch += stride)
        attempt(*rung, notch);
    }
    return std::move(best_ ? *best_ : *least_);
  }

 private:
  /// Each notch takes a fifth off the budget.
  static constexpr int notches = 12;

  void add_rung(Rung next) {
    const auto is_same = [&](const Rung& rung) {
      return rung.whole.seconds == next.whole.seconds && rung.whole.peak == next.whole.peak;
    };
    if (std::ranges::any_of(rungs_, is_same)) return;
    note(next.whole);
    rungs_.push_back(std::move(next));
  }

  bool note(const Attempt& found) {
    if (found.peak <= limit_ && (!best_ || found.seconds < best_->seconds)) best_ = found;
    if (!best_ && (!least_ || found.peak < least_->peak)) least_ = found;
    return found.peak <= limit_;
  }

  bool attempt(const Rung& rung, double notch) {
    Plan smaller = Recomputer(rung.draft, stages_.watch, std::pow(0.8, notch)).run();
    remove_dead_steps(smaller);
    return note(Attempt(stages_.finish(std::move(smaller), request_), stages_.watch));
  }

  /// Finds the first notch that fits, and then tries between it and the one before.
  void bisect(const Rung& rung) {
    const auto room =
        static_cast<double>(limit_ - rung.whole.floor()) / static_cast<double>(rung.whole.peak - rung.whole.floor());
    int notch = std::clamp(static_cast<int>(std::log(room) / std::log(0.8)), 1, notches);
    const int last = std::min(notch + 3, notches);
    while (notch <= last && !attempt(rung, notch)) ++notch;
    if (notch <= last) attempt(rung, attempt(rung, notch - 0.5) ? notch - 0.75 : notch - 0.25);
  }

  Stages& stages_;
  const PlanRequest& request_;
  std::int64_t limit_;
  std::vector<Rung> rungs_;
  std::optional<Attempt> best_;
  std::optional<Attempt> least_;
};

/// For a plan that is the smallest there is, and still too large.
[[noreturn]] inline void refuse_limit(const Attempt& least, std::int64_t limit) {
  constexpr std::size_t most_shown = 5;
  const Plan& plan = least.plan;
  std::vector<std::pair<std::int64_t, std::string>> tensors;
  const auto note = [&](PlanValueId id, const std::string& role) {
    const PlanValue& value = plan.values[id];
    tensors.emplace_back(value.shard_bytes(), fmt::format("{} bytes of {}{} [{}], {}", value.shard_bytes(), value.dtype,
                                                          value.tiling.shape, value.tiling.layout(), role));
  };
  for (std::size_t i = 0; i < plan.arguments.size(); ++i) {
    if (plan.argument_values[i]) note(plan.argument_values[i], fmt::format("input {}", i));
  }
  for (const PlanStep& step : plan.steps) {
    for (const PlanValueId output : step.outputs) {
      if (step.kind == PlanStep::Kind::view || plan.values[output].home.kind == Home::Kind::argument) continue;
      note(output, fmt::format("from {} at {}:{}", step.origin.op, step.origin.site.file, step.origin.site.line));
    }
  }
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& tensor) { return tensor.first; });
  tensors.erase(std::unique(tensors.begin(), tensors.end()), tensors.end());
  std::string largest;
  for (const auto& [bytes, text] : std::span(tensors).first(std::min(most_shown, tensors.size())))
    largest += (largest.empty() ? "" : "; ") + text;
  throw Error(
      ErrorCode::out_of_memory,
      "compile: the plan that needs least takes {} bytes on a device, but memory_limit is {}. Raise it, split the "
      "inputs further with auto_shard, or use more devices. The largest tensors are: {}.",
      least.peak, limit, largest);
}

/// The fastest plan that keeps the request's limit, if it has one. Throws Error if none does.
inline Plan fitting_plan(Stages& stages, const PlanRequest& request) {
  if (!request.memory_limit) return stages.finish(stages.draft(stages.choose(request), request), request);
  Attempt found = Fitter(stages, request).run(Rung(stages, request), true);
  if (found.peak > *request.memory_limit) refuse_limit(found, *request.memory_limit);
  return std::move(found.plan);
}

}  // namespace dtensor::detail
