#pragma once
#include <dtensor/tensor/tree.hpp>

namespace dtensor::detail {

inline void walk_tensors(TreeWalk tree, FunctionRef<void(AnyTensor&)> visit, Hasher* structure = nullptr) {
  const auto skip = [](AnyVariable& /*variable*/) {};
  LeafVisitor visitor(visit, skip);
  visitor.structure = structure;
  tree(visitor);
}

DTENSOR_INLINE AnyTensors tensors_of(TreeWalk tree, Hasher* structure) {
  AnyTensors tensors;
  const auto keep = [&](AnyTensor& leaf) { tensors.push_back(leaf); };
  walk_tensors(tree, keep, structure);
  return tensors;
}

DTENSOR_INLINE void replace_tensors(TreeWalk tree, std::span<const AnyTensor> tensors) {
  std::size_t next = 0;
  walk_tensors(tree, [&](AnyTensor& leaf) { leaf = tensors[next++]; });
}

DTENSOR_INLINE std::vector<NamedLeaf> named_leaves(TreeWalk tree) {
  std::vector<NamedLeaf> leaves;
  std::string path;
  const auto keep_tensor = [&](AnyTensor& leaf) { leaves.push_back({path, leaf, std::nullopt}); };
  const auto keep_variable = [&](AnyVariable& leaf) { leaves.push_back({path, {}, leaf}); };
  LeafVisitor visitor(keep_tensor, keep_variable);
  visitor.path = &path;
  tree(visitor);
  return leaves;
}

DTENSOR_INLINE AnyTensors tensors_like(const char* op, TreeWalk model, TreeWalk tree) {
  const auto paths = [](TreeWalk walk) {
    std::vector<std::string> names;
    for (NamedLeaf& leaf : named_leaves(walk)) {
      if (!leaf.variable) names.push_back(std::move(leaf.path));
    }
    return names;
  };
  const std::vector<std::string> expected = paths(model);
  const std::vector<std::string> found = paths(tree);
  if (expected != found) {
    const auto [want, got] = std::mismatch(expected.begin(), expected.end(), found.begin(), found.end());
    throw Error("{}: the trees differ: one has '{}' where the other has '{}'. Give them the same structure.", op,
                want == expected.end() ? "nothing" : *want, got == found.end() ? "nothing" : *got);
  }
  return tensors_of(tree);
}

}  // namespace dtensor::detail
