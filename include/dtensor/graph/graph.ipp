#pragma once
#include <dtensor/graph/graph.hpp>
#include <set>

namespace dtensor::detail {

DTENSOR_INLINE const ValueType& Value::type() const { return graph_->type(id_); }

inline std::optional<Mesh> common_mesh(ValueSpan operands) {
  std::optional<Mesh> common;
  for (const Value& operand : operands) {
    const std::optional<Mesh>& mesh = operand.graph().mesh(operand.id());
    if (mesh && common && *mesh != *common) {
      throw Error(
          "the operands are on different meshes, {{{}}} and {{{}}}. Call copy_to_mesh on one of them with a layout on "
          "the other's mesh.",
          *common, *mesh);
    }
    if (mesh && !common) common = mesh;
  }
  return common;
}

DTENSOR_INLINE Values Graph::add(std::shared_ptr<const Primitive> primitive, ValueSpan operands,
                                 const NodeOptions& options) {
  std::optional<Mesh> target = options.mesh;
  if (!target && !is_identity(*primitive)) target = common_mesh(operands);
  const auto sparse = [](const Value& operand) { return operand.type().sparse_rank > 0; };
  if (!primitive->takes_sparse() && std::any_of(operands.begin(), operands.end(), sparse)) {
    throw Error(ErrorCode::unsupported, "this takes no sparse tensor. Convert it with to_dense.");
  }
  const ValueTypes types = primitive->infer(operands);
  for (const ValueType& result : types) checked_bytes(result.shape, result.dtype);
  Node node{std::move(primitive), {}, 0, 0, origin, options.split_like ? producer(options.split_like.id()) : -1};
  for (const Value& operand : operands) node.operands.push_back((target ? on_mesh(operand, *target) : operand).id());
  return call(append(std::move(node), types, target)).results;
}

DTENSOR_INLINE Fingerprint Graph::key_of(const Node& node, const std::optional<Mesh>& mesh) {
  Hasher hasher;
  node.primitive->hash(hasher.add(node.primitive->name(), node.operands, mesh));
  return hasher.finish();
}

DTENSOR_INLINE NodeId Graph::append(Node node, const ValueTypes& types, const std::optional<Mesh>& mesh) {
  const NodeId id = node_count();
  if (node.primitive->mergeable()) {
    const auto [known, is_new] = by_key_.try_emplace(key_of(node, mesh), id);
    if (!is_new) return known->second;
  }
  node.first_result = value_count();
  node.result_count = static_cast<int>(types.size());
  const bool forwards = is_identity(*node.primitive);
  for (int i = 0; i < node.result_count; ++i) {
    values_.push_back({types[i], forwards ? values_[node.operands[i]].mesh : mesh, id});
  }
  nodes_.push_back(std::move(node));
  return id;
}

DTENSOR_INLINE Value Graph::on_mesh(Value value, const Mesh& target) {
  if (mesh(value.id())) return value;
  const auto key = [&](NodeId id) { return fingerprint_of(id, target); };
  const auto placed = [&](ValueId id) {
    if (mesh(id)) return id;
    return node(placed_.at(key(producer(id)))).first_result + id - node(producer(id)).first_result;
  };
  std::set<NodeId> missing;
  for (std::vector<NodeId> stack{producer(value.id())}; !stack.empty();) {
    const NodeId id = stack.back();
    stack.pop_back();
    if (placed_.contains(key(id)) || !missing.insert(id).second) continue;
    for (const ValueId operand : node(id).operands) {
      if (!mesh(operand)) stack.push_back(producer(operand));
    }
  }
  for (const NodeId id : missing) {
    Node copy = node(id);
    for (ValueId& operand : copy.operands) operand = placed(operand);
    ValueTypes types;
    for (int i = 0; i < copy.result_count; ++i) types.push_back(type(copy.first_result + i));
    placed_[key(id)] = append(std::move(copy), types, target);
  }
  return this->value(placed(value.id()));
}

DTENSOR_INLINE Call Graph::call(NodeId id) {
  Call result;
  for (const ValueId operand : node(id).operands) result.operands.push_back(value(operand));
  for (int i = 0; i < node(id).result_count; ++i) result.results.push_back(value(node(id).first_result + i));
  return result;
}

DTENSOR_INLINE Fingerprint Graph::fingerprint() const {
  Hasher hasher;
  for (const Node& each : nodes_) {
    hasher.add(key_of(each, each.result_count > 0 ? mesh(each.first_result) : std::nullopt), each.origin.phase);
  }
  return hasher.finish();
}

}  // namespace dtensor::detail
