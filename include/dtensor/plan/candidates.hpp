// Lists and prices the options of every vertex of a network.
#pragma once
#include <dtensor/plan/choose.hpp>
#include <dtensor/plan/offer.hpp>
#include <dtensor/plan/plan.hpp>
#include <dtensor/plan/suggestions.hpp>

namespace dtensor::detail {

/// The placement of a composite's parts when its operands arrive in `tilings`, and its seconds.
using PlanParts =
    FunctionRef<std::pair<std::shared_ptr<const Placement>, double>(const Vertex&, const std::vector<Tiling>&)>;

class Candidates {
 public:
  /// `parameters` are the tilings of those of a decomposition.
  Candidates(const Network& network, Strategies& strategies, const PlanRequest& request, const ChoiceOptions& settings,
             std::span<const Tiling> parameters, PlanParts plan_parts)
      : options(network.vertices.size()),
        ways(network.vertices.size()),
        network_(network),
        strategies_(strategies),
        request_(request),
        settings_(settings),
        parameters_(parameters),
        plan_parts_(plan_parts),
        partial_(network.flows.size()) {
    if (request.guide != nullptr) {
      const std::vector<Choice>& choices = request.guide->choices;
      for (auto choice = choices.rbegin(); choice != choices.rend(); ++choice)
        guides_[choice->node].push_back(&choice->split);
    }
    for (const VertexId id : network.vertices.ids()) classify(id);
    suggestions_.emplace(network, strategies, ways, options);
    is_plain_ = !settings.splits_anywhere && suggestions_->leaves_no_choice();
    for (const VertexId id : network.vertices.ids()) {
      if (options[id] == nullptr)
        options[id] = ways[id] != nullptr ? &splits_of(id) : &followers_of(network.vertices[id]);
      note_partial_axes(id);
    }
  }

  Suggestions& suggestions() { return *suggestions_; }

  /// Tells a node apart from others in the same function at other sizes.
  [[nodiscard]] Fingerprint name_of(VertexId id) const {
    const Node& node = network_.vertices[id].node();
    return fingerprint_of(node.primitive->name(), node.origin.call, node.origin.phase, mesh_of(network_.vertices[id]));
  }

  Table<VertexId, const Options*> options;
  /// Null for a vertex that has no rule.
  Table<VertexId, const Ways*> ways;

 private:
  [[nodiscard]] const Flow& flow_of(const Vertex& vertex) const {
    return network_.flows[vertex.results.empty() ? vertex.inputs[0].flow : vertex.results[0]];
  }
  [[nodiscard]] const Mesh& mesh_of(const Vertex& vertex) const { return *flow_of(vertex).mesh; }
  [[nodiscard]] AxisMask all_axes_of(const Vertex& vertex) const { return axis_bit(mesh_of(vertex).rank()) - 1; }

  const Options& only(const TilingIds& needs, TilingId result) {
    return strategies_.options(fingerprint_of(needs, result),
                               [&] { return Options({{.needs = needs, .results = {result}}}); });
  }

  /// Gives a vertex its rules or its one option, unless it follows a reference that has a choice.
  void classify(VertexId id) {
    const Vertex& vertex = network_.vertices[id];
    const ValueType& type = *flow_of(vertex).type;
    std::optional<Tiling> fixed;
    if (vertex.kind == Vertex::Kind::op) {
      ways[id] = &strategies_.ways_of(*vertex.graph, vertex.id);
    } else if (vertex.kind == Vertex::Kind::pinned) {
      const FixedTilings& pinned = *vertex.node().as<FixedTilings>();
      TilingIds needs;
      for (int i = 0; i < std::ssize(vertex.inputs); ++i) needs.push_back(strategies_.id_of(pinned.operand_tiling(i)));
      options[id] = &only(needs, strategies_.id_of(pinned.result_tiling()));
    } else if ((fixed = fixed_tiling(vertex))) {
      const TilingId tiling = strategies_.id_of(*fixed);
      options[id] = &only(TilingIds(vertex.inputs.size(), tiling), tiling);
    } else if (!vertex.reference || !follows_exactly(vertex)) {
      ways[id] = &strategies_.passing(type, vertex.is_carry);
    }
  }

  static bool follows_exactly(const Vertex& vertex) {
    return vertex.is_result || vertex.node().as<Relayout>()->match != Match::preferred;
  }

  std::optional<Tiling> fixed_tiling(const Vertex& vertex) {
    if (vertex.graph == nullptr) return std::nullopt;
    const Shape& shape = flow_of(vertex).type->shape;
    if (const auto* argument = vertex.node().as<Argument>()) {
      const bool is_open =
          argument->index < std::ssize(settings_.open_arguments) && settings_.open_arguments[argument->index];
      return is_open ? std::nullopt : std::optional(Tiling::of(request_.arguments[argument->index].layout, shape));
    }
    // Those of a decomposition are the first nodes of its graph.
    if (vertex.kind == Vertex::Kind::argument) return parameters_[vertex.id.index()];
    const Relayout& relayout = *vertex.node().as<Relayout>();
    if (relayout.layout)
      return relayout.layout->rank() == shape.rank() ? std::optional(Tiling::of(*relayout.layout, shape))
                                                     : std::nullopt;
    const Options* reference = options[network_.flows[vertex.reference].producer];
    if (reference == nullptr || relayout.match == Match::with_partial_sums || !follows_exactly(vertex))
      return std::nullopt;
    return Strategies::tiling_like(strategies_.tiling(reference->list[0].results[0]), mesh_of(vertex), shape);
  }

  void note_partial_axes(VertexId id) {
    const Vertex& vertex = network_.vertices[id];
    for (std::size_t i = 0; i < vertex.results.size(); ++i) {
      for (const TilingId result : options[id]->result(i).tilings) {
        const Tiling& tiling = strategies_.tiling(result);
        if (tiling.reduction == backend::Reduction::sum) partial_[vertex.results[i]] |= tiling.partial;
      }
    }
  }

  /// The axes along which the addends of all inputs could pass a linear op. Those of sparse values differ in which
  /// entries they have.
  [[nodiscard]] AxisMask carried_axes(const Vertex& vertex) const {
    if (vertex.inputs.empty() || flow_of(vertex).type->sparse_rank > 0) return 0;
    AxisMask axes = all_axes_of(vertex);
    for (const Vertex::Input& input : vertex.inputs) {
      if (!vertex.is_carry) axes &= *network_.flows[input.flow].mesh == mesh_of(vertex) ? partial_[input.flow] : 0;
    }
    return axes;
  }

  const Options& followers_of(const Vertex& vertex) {
    const Flow& reference = network_.flows[vertex.reference];
    const Vertex& producer = network_.vertices[reference.producer];
    const Side& models = options[reference.producer]->result(std::ranges::find(producer.results, vertex.reference) -
                                                             producer.results.begin());
    const bool keeps_addends =
        vertex.node().as<Relayout>()->match == Match::with_partial_sums && !strategies_.target.is_reproducible;
    const AxisMask carried = keeps_addends ? carried_axes(vertex) : 0;
    const Shape& shape = flow_of(vertex).type->shape;
    return strategies_.options(fingerprint_of(models.key, mesh_of(vertex), shape, carried), [&] {
      std::vector<Option> list;
      std::unordered_set<TilingId> seen;
      for (const TilingId model : models.tilings) {
        Tiling tiling = Strategies::tiling_like(strategies_.tiling(model), mesh_of(vertex), shape);
        for (const AxisMask partial : {AxisMask{0}, carried & ~tiling.split_axes()}) {
          tiling.partial = partial;
          const TilingId id = strategies_.id_of(tiling);
          if (seen.insert(id).second) list.push_back({.needs = {id}, .results = {id}});
        }
      }
      return Options(std::move(list));
    });
  }

  /// At sizes of 0 and 1 an op may have nodes that the guide lacks, or lack some that it has.
  const Split* guide_for(VertexId id) {
    const auto found =
        network_.vertices[id].kind == Vertex::Kind::op && !guides_.empty() ? guides_.find(name_of(id)) : guides_.end();
    if (found == guides_.end() || found->second.empty()) return nullptr;
    const Split* guide = found->second.back();
    found->second.pop_back();
    const std::vector<ShardingRule>& rules = ways[id]->rules;
    return guide->way < std::ssize(rules) && guide->assignment.size() == rules[guide->way].factors.size() ? guide
                                                                                                          : nullptr;
  }

  /// Whether a vertex just follows its operands. Parts are planned anew for each option of their composite, so a way of
  /// many parts does that, and so do the parts themselves, wherever it is the obvious thing.
  bool has_no_choice(VertexId id) {
    if (settings_.splits_anywhere) return false;
    const ShardingRule& last = ways[id]->rules.back();
    // One that can move axes may still take up those that its operand has lost on the way.
    if (is_plain_ || (last.keeps_splits && !last.moves_axes)) return true;
    const bool is_part = !parameters_.empty() && network_.vertices[id].kind != Vertex::Kind::port;
    return (last.keeps_splits || is_part) && suggestions_->is_obvious(id);
  }

  Offer offer_for(VertexId id) {
    const Vertex& vertex = network_.vertices[id];
    const Suggestions::Plain& plain = suggestions_->plain(id);
    Offer offer{has_no_choice(id) ? Offer::Range::plain : Offer::Range::near, plain.split};
    if (const Split* guide = guide_for(id)) offer = {Offer::Range::guide, *guide};
    for (const ShardingRule& rule : ways[id]->rules) {
      offer.suggested.push_back(settings_.open_arguments.empty()
                                    ? suggestions_->axes_for(vertex, rule)
                                    : SmallVector<AxisMask>(rule.factors.size(), all_axes_of(vertex)));
    }
    offer.is_open = settings_.splits_anywhere || (!plain.fits && vertex.kind == Vertex::Kind::op);
    offer.shared = settings_.splits_anywhere ? 0 : plain.agreed;
    offer.carried = carried_axes(vertex);
    if (vertex.kind == Vertex::Kind::relayout) offer.trailing = vertex.node().as<Relayout>()->layout;
    offer.limits =
        parameters_.empty() ? Offer::Limits{320, settings_.splits_anywhere ? 40U : 10U} : Offer::Limits{16, 4};
    return offer;
  }

  const Options& splits_of(VertexId id) {
    const Vertex& vertex = network_.vertices[id];
    const Ways& all = *ways[id];
    const Offer offer = offer_for(id);
    return strategies_.options(fingerprint_of(all.key, mesh_of(vertex), offer, request_.strict), [&] {
      std::vector<Option> list;
      for (const Split& split : offer.splits(all.rules, mesh_of(vertex)))
        list.push_back(option_for(vertex, all, split, offer.suggested[split.way]));
      return Options(std::move(list), all.rules[0].follows_operands);
    });
  }

  Option option_for(const Vertex& vertex, const Ways& all, const Split& split, const SmallVector<AxisMask>& suggested) {
    const ShardingRule& rule = all.rules[split.way];
    const Mesh& mesh = mesh_of(vertex);
    Option option{split};
    std::vector<Tiling> needs;
    for (const ShardingRule::Tensor& operand : rule.operands) {
      option.needs.push_back(strategies_.id_of(needs.emplace_back(operand_tiling(rule, operand, split, mesh))));
    }
    if (rule.decomposes) {
      std::tie(option.parts, option.seconds) = plan_parts_(vertex, needs);
      if (rule.follows_operands) option.seconds = 0;  // Only the data could price its parts.
      for (const Tiling& result : option.parts->output_tilings) option.results.push_back(strategies_.id_of(result));
      return option;
    }
    for (const ShardingRule::Tensor& result : rule.results)
      option.results.push_back(strategies_.id_of(result_tiling(rule, result, split, mesh)));
    if (!all.kernel) return option;
    // A split that nothing suggests has to pay for itself in traffic.
    Split credited = split;
    for (int f = 0; f < rule.factors.rank(); ++f) credited.assignment[f] = split.assignment[f].within(suggested[f]);
    option.seconds = kernel_seconds(vertex, rule, credited, std::holds_alternative<backend::Map>(*all.kernel));
    return option;
  }

  [[nodiscard]] double kernel_seconds(const Vertex& vertex, const ShardingRule& rule, const Split& split,
                                      bool is_map) const {
    double bytes = 0;
    const auto shard = [&](const ShardingRule::Tensor& tensor, FlowId flow) {
      const Tiling tiling = operand_tiling(rule, tensor, split, mesh_of(vertex));
      if (network_.flows[flow].type->sparse_rank == 0) bytes += CostModel::shard_bytes(tiling, tensor.dtype);
      return tiling.largest_shape();
    };
    std::vector<Shape> results;
    for (std::size_t i = 0; i < rule.results.size(); ++i) results.push_back(shard(rule.results[i], vertex.results[i]));
    // Most maps fuse with others, and then touch no memory of their own.
    constexpr double fused_together = 4;
    if (is_map) return strategies_.model.memory_seconds(bytes / fused_together);
    std::vector<Shape> operands;
    for (std::size_t i = 0; i < rule.operands.size(); ++i)
      operands.push_back(shard(rule.operands[i], vertex.inputs[i].flow));
    const Primitive& primitive = *vertex.node().primitive;
    const double flops = primitive.flops(operands, results);
    if (primitive.touches_little()) bytes = 2 * flops * static_cast<double>(size_of(rule.results[0].dtype));
    return strategies_.model.kernel_seconds(flops, bytes, rule.results[0].dtype);
  }

  const Network& network_;
  Strategies& strategies_;
  const PlanRequest& request_;
  const ChoiceOptions& settings_;
  std::span<const Tiling> parameters_;
  PlanParts plan_parts_;
  std::optional<Suggestions> suggestions_;
  bool is_plain_ = false;
  Table<FlowId, AxisMask> partial_;  // The axes along which some option leaves it a partial sum.
  std::unordered_map<Fingerprint, std::vector<const Split*>> guides_;  // The next one last.
};

}  // namespace dtensor::detail
