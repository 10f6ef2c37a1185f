// Which splits a vertex may choose among: those near the one that follows its operands, or only that one.
#pragma once
#include <dtensor/plan/splits.hpp>

namespace dtensor::detail {

/// All that decides the splits of some rules on a mesh.
struct Offer {
  enum class Range : std::uint8_t {
    guide,  ///< Only `first`, which a plan at other sizes chose.
    plain,  ///< Only `first`, with and without addends that pass through.
    near,   ///< Those near it, in every way.
  };
  /// Pricing a decomposition means planning it, and a table of transfers grows with the square.
  struct Limits {
    std::size_t kernels;
    std::size_t decompositions;
  };

  Range range;
  Split first;
  /// By way and factor, the axes that are credited with the work that they save.
  std::vector<SmallVector<AxisMask>> suggested{};
  /// Whether a factor may take other axes too.
  bool is_open = false;
  /// The axes that must split something, and those along which addends may pass.
  AxisMask shared = 0;
  AxisMask carried = 0;
  /// How the last dimensions must lie, for a relayout under `vmap`.
  std::optional<Layout> trailing{};
  Limits limits{};

  /// The plainest comes first.
  [[nodiscard]] std::vector<Split> splits(const std::vector<ShardingRule>& rules, const Mesh& mesh) const {
    std::vector<Split> found;
    const AxisMask passing = carried_by(rules[first.way]);
    if (range == Range::near) {
      for (int turn = 0; turn < std::ssize(rules); ++turn)
        add_near(rules, (first.way + turn) % static_cast<int>(rules.size()), mesh, found);
    } else {
      found.push_back({first.way, first.assignment, first.carried & passing});
      const AxisMask free = passing & ~first.split_axes();
      if (range == Range::plain && free != 0) found.push_back({first.way, first.assignment, free});
    }
    for (Split& split : found) {
      if (trailing) fix_trailing(split);
    }
    return found;
  }

  friend void hash_into(Hasher& hasher, const Offer& offer) {
    hasher.add(offer.range, offer.first, offer.suggested, offer.is_open, offer.shared, offer.carried, offer.trailing,
               offer.limits.kernels, offer.limits.decompositions);
  }

 private:
  [[nodiscard]] AxisMask carried_by(const ShardingRule& rule) const {
    return rule.linear && !rule.decomposes ? carried : 0;
  }

  void add_near(const std::vector<ShardingRule>& rules, int way, const Mesh& mesh, std::vector<Split>& found) const {
    const ShardingRule& rule = rules[way];
    Freedom freedom{suggested[way], carried_by(rule)};
    for (int f = 0; f < rule.factors.rank(); ++f)
      freedom.by_factor[f] = rule.factors[f] <= 1 ? 0 : is_open ? ~AxisMask{0} : suggested[way][f];
    std::vector<Split> seeds{{way, Assignment(rule.factors.size(), {})}};
    if (way == first.way) seeds.insert(seeds.begin(), first);
    const std::size_t end = found.size() + (rule.decomposes ? limits.decompositions : limits.kernels);
    for (Split& split : splits_near(rule, mesh, seeds, freedom, limits.kernels)) {
      if (found.size() < end && (shared & ~split.split_axes()) == 0 && !gathers(rules, split, mesh) &&
          !decomposes_in_vain(rules, split))
        found.push_back(std::move(split));
    }
  }

  /// Whether `split` needs a much larger shard than a `first` whose way is there to prevent that.
  [[nodiscard]] bool gathers(const std::vector<ShardingRule>& rules, const Split& split, const Mesh& mesh) const {
    if (!rules[first.way].limits_shards) return false;
    const auto largest_need = [&](const Split& each) {
      std::int64_t most = 0;
      for (const ShardingRule::Tensor& operand : rules[each.way].operands)
        most = std::max(most, operand_tiling(rules[each.way], operand, each, mesh).largest_shard());
      return most;
    };
    const std::int64_t held = largest_need(first);
    return largest_need(split) - held > held / 2;
  }

  /// Whether `split` is of a decomposition, but leaves whole all that the kernel's rule needs whole.
  static bool decomposes_in_vain(const std::vector<ShardingRule>& rules, const Split& split) {
    const ShardingRule& rule = rules[split.way];
    if (split.way == 0 || !rule.decomposes) return false;
    for (std::size_t i = 0; i < rule.operands.size(); ++i) {
      for (int dim = 0; dim < rule.operands[i].shape.rank(); ++dim) {
        const int factor = rule.operands[i][dim].factor;
        const bool is_split = factor != ShardingRule::whole && !split.assignment[factor].empty();
        if (is_split && rules[0].operands[i][dim].factor == ShardingRule::whole) return false;
      }
    }
    return true;
  }

  void fix_trailing(Split& split) const {
    const Tiling fixed = Tiling::of(*trailing, Shape::filled(trailing->rank(), 0));
    const int lead = static_cast<int>(split.assignment.size()) - trailing->rank();
    for (int dim = 0; dim < std::ssize(split.assignment); ++dim) {
      split.assignment[dim] =
          dim < lead ? split.assignment[dim].within(fixed.replica_axes()) : fixed.cuts[dim - lead].axes;
    }
    split.carried = fixed.partial;
  }
};

}  // namespace dtensor::detail
