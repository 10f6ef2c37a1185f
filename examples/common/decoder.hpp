// Greedy decoding with a key-value cache: one plan for a prompt, and one for every token after it.
#pragma once
#include "gpt.hpp"

namespace gpt {

/// Heads, hidden units and vocabulary are split over all of `mesh`. Each further stage is a mesh of that shape on the
/// devices that follow.
inline Placement tensor_parallel(const dt::Mesh& mesh, int stages = 1) {
  Placement placement;
  for (const dt::MeshAxis& axis : mesh.axes()) placement.model_axes.push_back(axis.name);
  std::vector<dt::DeviceId> devices = mesh.devices();
  const int step = *std::max_element(devices.begin(), devices.end()) + 1;
  for (int stage = 0; stage < stages; ++stage) {
    placement.stages.emplace_back(mesh.axes(), devices);
    for (dt::DeviceId& device : devices) device += step;
  }
  return placement;
}

/// Whether a weight is one of the large matrices, which may be kept in 16 bits while all else stays f32.
inline bool is_matrix(const std::string& name, const dt::Shape& shape) {
  return shape.rank() > 1 && name.ends_with("weight") && name != "wpe.weight";
}

template <dt::Backend B>
struct Prediction {
  /// [1, vocabulary], split as the vocabulary is.
  dt::TensorWithLayout<B> logits;
  /// [1, 1]: the likeliest token, ready to be fed back.
  dt::TensorWithLayout<B> token;
};

/// A compiled function of ids [1, length] and the number of tokens before them, which predicts the token after them.
/// It keeps the keys and values of up to `capacity` tokens in variables.
template <dt::Backend B>
auto make_decoder(const dt::Runtime<B>& runtime, const Config& config, const Placement& placement,
                  const Weights<B>& weights, std::int64_t capacity) {
  using Tensor = dt::TensorWithLayout<B>;
  const std::vector<Cache<B>> caches = make_caches(runtime, config, placement, 1, capacity);
  const dt::Layout replicated = placement.layout(0, {whole, whole});
  return dt::compile(runtime, [=](const Tensor& ids, const Tensor& position) {
    const Model<B> pass{.weights = weights, .placement = placement, .caches = &caches, .position = position};
    const Tensor last = dt::squeeze(dt::slice_axis(pass.states(ids), 1, ids.size(1) - 1, ids.size(1)), 1);
    // One state goes back to the first stage, which has the output matrix and needs the token.
    const Tensor logits = dt::linear(dt::copy_to_mesh(pass.normalize(last, weights.norm), replicated), weights.tokens);
    return Prediction<B>{logits, dt::relayout(dt::argmax(logits, 1, {.keepdims = true}), replicated)};
  });
}

/// Token ids as the decoder takes them.
template <dt::Backend B>
dt::TensorWithLayout<B> ids_of(const dt::Runtime<B>& runtime, const Placement& placement,
                               const std::vector<std::int64_t>& ids) {
  return dt::broadcast(runtime, dt::HostTensor({1, std::ssize(ids)}, ids), placement.stages[0]);
}

}  // namespace gpt
