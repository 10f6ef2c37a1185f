// The search for the best layouts of a function's arguments. The chooser proposes them with all else, and each proposal
// is judged by the plan that a call would really get. What is left of a fixed budget goes on trying others.
#pragma once
#include <dtensor/plan/fit.hpp>

namespace dtensor::detail {

class LayoutSearch {
 public:
  LayoutSearch(Stages& stages, PlanRequest request, const std::vector<bool>& open)
      : stages_(stages), request_(std::move(request)), open_(open) {
    for (const StoredType& argument : request_.arguments) best_.push_back(argument.layout);
  }

  /// Throws Error if no layouts keep the memory limit.
  std::vector<Layout> run() && {
    list_options();
    propose();
    try_out(std::vector(best_));  // Still the given ones, if a strict scope has refused every proposal.
    const std::vector<Layout> proposed = best_;
    try_others();
    if (verdict_.first > 0) {
      // Only proposals are met under every limit, so only their need is sure to be enough for another search.
      apply(best_ = proposed);
      fitting_plan(stages_, request_);
    }
    return best_;
  }

 private:
  /// In `Stages::work`: about a second.
  static constexpr std::int64_t long_search = 150'000;
  /// The bytes over the limit, and then the seconds.
  using Verdict = std::pair<std::int64_t, double>;

  void apply(const std::vector<Layout>& layouts) {
    for (std::size_t i = 0; i < layouts.size(); ++i) request_.arguments[i].layout = layouts[i];
  }

  /// Layouts whose plain plan is too large.
  struct Oversized {
    std::vector<Layout> layouts;
    Rung plain;
    /// What that took to plan.
    std::int64_t work;

    /// A guess, with steps repeated: a forward pass is a third of the work. What cannot fit comes last.
    [[nodiscard]] Verdict within(std::int64_t limit) const {
      const Attempt& whole = plain.whole;
      const std::int64_t floor = whole.floor();
      if (floor >= limit - limit / 16) return {floor, 0};
      return {0, whole.seconds *
                     (1 + static_cast<double>(whole.peak - limit) / static_cast<double>(whole.peak - floor) / 3)};
    }
  };

  /// Raises the price of memory until a proposal fits as it is.
  void propose() {
    const std::vector<Layout> given = best_;
    std::vector<Oversized> too_large;
    const std::span<const double> prices = memory_prices(stages_);
    for (std::size_t rung = 0; rung <= prices.size() && verdict_.first > 0; ++rung) {
      const Placement placement = stages_.choose(request_, {true, open_, rung == 0 ? 0 : prices[rung - 1] * unit_});
      std::vector<Layout> layouts = given;
      for (const PlacedNode& node : placement.nodes) {
        const auto* argument = dynamic_cast<const Argument*>(node.primitive.get());
        if (argument != nullptr && open_[argument->index]) layouts[argument->index] = node.tilings[0].layout();
      }
      std::vector<Layout> steered = layouts;
      for (const auto& [argument, layout] : placement.steering) steered[argument] = layout;
      judge(steered, too_large);
      if (!stages_.is_large()) judge(layouts, too_large);
    }
    // One of those may still be the fastest, with some steps repeated.
    std::ranges::stable_sort(too_large, {}, [&](const Oversized& each) { return each.within(*request_.memory_limit); });
    for (std::size_t i = 0; i < too_large.size(); ++i) {
      const bool is_promising = too_large[i].plain.whole.seconds < verdict_.second;
      const bool may_win = stages_.work < long_search ? is_promising || !stages_.is_large() : is_promising && i == 0;
      if (verdict_.first > 0 || may_win) squeeze(std::move(too_large[i]));
    }
  }

  void keep(const std::vector<Layout>& layouts, Verdict verdict) {
    if (Verdict(verdict.first, verdict.second * (1 + 1e-9)) < verdict_)
      std::tie(best_, verdict_) = std::pair(layouts, verdict);
  }

  /// Plans `layouts` unless that was done before. If that plan does not fit, they join `too_large`.
  void judge(const std::vector<Layout>& layouts, std::vector<Oversized>& too_large) {
    if (!judged_.insert(fingerprint_of(layouts)).second) return;
    apply(layouts);
    const std::int64_t before = stages_.work;
    std::optional<Rung> plain = allowed_rung(stages_, request_);
    if (!plain) return;
    const Attempt& whole = plain->whole;
    if (unit_ == 0) unit_ = whole.seconds_per_byte();
    if (whole.peak <= request_.memory_limit.value_or(whole.peak)) return keep(layouts, {0, whole.seconds});
    too_large.push_back({layouts, std::move(*plain), stages_.work - before});
  }

  void squeeze(Oversized each) {
    const std::int64_t limit = request_.memory_limit.value();
    apply(each.layouts);
    DeviceBytes arguments;
    for (const StoredType& argument : request_.arguments) arguments.add(argument);
    const std::map<DeviceId, std::int64_t> held = std::move(arguments).total();
    if (std::ranges::any_of(held, [&](const auto& device) { return device.second > limit; }))
      return keep(each.layouts, {each.plain.whole.peak - limit, 0});
    stages_.work += each.work;  // The budgets count a fit with all its rungs.
    const Attempt fitted = Fitter(stages_, request_).run(std::move(each.plain), false);
    keep(each.layouts, {std::max<std::int64_t>(fitted.peak - limit, 0), fitted.seconds});
  }

  void try_out(const std::vector<Layout>& layouts) {
    std::vector<Oversized> too_large;
    judge(layouts, too_large);
    for (Oversized& each : too_large) squeeze(std::move(each));
  }

  void list_options() {
    constexpr std::size_t most_layouts = 64;
    double combinations = 1;
    for (std::size_t i = 0; i < best_.size(); ++i) {
      std::vector<Layout>& layouts = options_.emplace_back();
      if (!open_[i]) continue;
      const Shape& shape = request_.arguments[i].shape;
      ShardingRule rule{.results = {ShardingRule::untied(DType::f32, shape)}};
      rule.pass_all();
      const Split whole{0, Assignment(shape.size(), {})};
      const Mesh& mesh = best_[i].mesh();
      for (const Split& split :
           splits_near(rule, mesh, {&whole, 1}, {SmallVector<AxisMask>(shape.size(), ~AxisMask{0})}, most_layouts)) {
        layouts.push_back(result_tiling(rule, rule.results[0], split, mesh).layout());
      }
      combinations *= static_cast<double>(layouts.size());
    }
    // Trying others pays only where a good part of them can be tried.
    budget_ = combinations < 50'000 ? long_search : long_search / 30;
  }

  /// Changes the layouts of `count` of the arguments from `first` on, in every way.
  void vary(std::vector<Layout> layouts, std::size_t first, int count) {
    if (count == 0) return try_out(layouts);
    for (std::size_t i = first; i < layouts.size(); ++i) {
      const Layout kept = layouts[i];
      for (const Layout& layout : options_[i]) {
        if (stages_.work >= budget_) return;
        layouts[i] = layout;
        if (layout != kept) vary(layouts, i + 1, count - 1);
      }
      layouts[i] = kept;
    }
  }

  /// One argument at a time while that helps, then two, and so on.
  void try_others() {
    for (int count = 1; count <= std::ssize(best_) && stages_.work < budget_; ++count) {
      const Verdict before = verdict_;
      vary(best_, 0, count);
      if (verdict_ < before) count = 0;
    }
  }

  Stages& stages_;
  PlanRequest request_;
  const std::vector<bool>& open_;
  std::int64_t budget_ = 0;
  double unit_ = 0;  // Of the prices of memory, from the first plan.
  std::vector<Layout> best_;
  Verdict verdict_{std::numeric_limits<std::int64_t>::max(), 0};
  std::vector<std::vector<Layout>> options_;  // By argument.
  std::unordered_set<Fingerprint> judged_;
};

}  // namespace dtensor::detail
