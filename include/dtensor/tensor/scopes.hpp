// Defaults that hold on this thread while an object lives.
#pragma once
#include <dtensor/sharding/layout.hpp>

namespace dtensor {
namespace detail {

struct Defaults {
  std::optional<Mesh> mesh;
  std::optional<Layout> layout;

  /// The default layout if it has this rank, else replicated on the default mesh, else nothing.
  [[nodiscard]] std::optional<Layout> layout_for(int rank) const {
    if (layout && layout->rank() == rank) return layout;
    if (mesh) return Layout::replicated(*mesh, rank);
    return std::nullopt;
  }
  friend void hash_into(Hasher& hasher, const Defaults& defaults) { hasher.add(defaults.mesh, defaults.layout); }
};

Defaults& thread_defaults();

/// Sets a variable until the end of the scope.
template <class T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value) : variable_(variable), outer_(std::move(variable)) { variable_ = std::move(value); }
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = std::move(outer_); }

 private:
  T& variable_;
  T outer_;
};

}  // namespace detail

/// Creation ops without a layout, and function outputs that nothing else places, go on `mesh`.
class [[nodiscard]] DefaultMesh {
 public:
  explicit DefaultMesh(const Mesh& mesh) : scope_(detail::thread_defaults(), {mesh, std::nullopt}) {}

 private:
  detail::ScopedValue<detail::Defaults> scope_;
};

/// As `DefaultMesh` with the layout's mesh, and those of the layout's rank take the layout.
class [[nodiscard]] DefaultLayout {
 public:
  explicit DefaultLayout(const Layout& layout) : scope_(detail::thread_defaults(), {layout.mesh(), layout}) {}

 private:
  detail::ScopedValue<detail::Defaults> scope_;
};

}  // namespace dtensor
