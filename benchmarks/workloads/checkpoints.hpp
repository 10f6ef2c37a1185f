// Writing 512 MiB to a checkpoint, and reading it back into another layout.
#pragma once
#include <unistd.h>

#include <filesystem>
#include <map>

#include "setup.hpp"

namespace bench {

/// Tensors, and a folder for them under TMPDIR that goes with this object.
template <dt::Backend B>
class SavedState {
 public:
  explicit SavedState(const Setup<B>& setup) : setup_(setup) {
    for (int i = 0; i < 16; ++i) tensors_[fmt::format("t{}", i)] = setup.normal({2048, 4096}, setup.rows);
    // Every process must name the same folder.
    const auto fill = [](const dt::Box& /*box*/, std::span<std::int64_t> id) { id[0] = getpid(); };
    const auto ids = dt::distribute(setup.runtime, {setup.mesh.size()}, dt::DType::i64, setup.layout("x"), fill);
    folder_ = std::filesystem::temp_directory_path() / fmt::format("dtensor-bench-{}", dt::to_host(ids).at(0));
  }
  SavedState(const SavedState&) = delete;
  SavedState& operator=(const SavedState&) = delete;
  ~SavedState() { remove(); }

  void save(bool sync) const { dt::save(folder_, tensors_, {.sync = sync}); }

  void remove() const {
    std::error_code ignored;
    if (setup_.runtime.is_local(0)) std::filesystem::remove_all(folder_, ignored);
  }

  void restore() {
    restored_.clear();
    const dt::Checkpoint file(folder_);
    for (const auto& entry : tensors_) restored_[entry.first] = file.load(setup_.runtime, entry.first, setup_.columns);
  }

  void check_restored() const {
    for (const auto& [name, saved] : tensors_)
      require_close(name, dt::to_host(restored_.at(name)), dt::to_host(saved), 0);
  }

 private:
  const Setup<B>& setup_;
  std::map<std::string, dt::TensorWithLayout<B>> tensors_;
  std::map<std::string, dt::TensorWithLayout<B>> restored_;
  std::filesystem::path folder_;
};

template <dt::Backend B>
Case save_case(const Setup<B>& setup, bool sync) {
  const auto state = std::make_shared<SavedState<B>>(setup);
  const auto check = [=] {
    state->restore();
    state->check_restored();
  };
  return {.run = [=] { state->save(sync); }, .check = check, .prepare = [=] { state->remove(); }};
}

template <dt::Backend B>
Case restore_case(const Setup<B>& setup) {
  const auto state = std::make_shared<SavedState<B>>(setup);
  state->save(false);
  return {[=] { state->restore(); }, [=] { state->check_restored(); }};
}

template <dt::Backend B>
void add_checkpoints(Workloads& workloads, const Setup<B>& setup) {
  workloads.push_back({"checkpoint_save", [&setup] { return save_case(setup, false); }});
  workloads.push_back({"checkpoint_save_fsync", [&setup] { return save_case(setup, true); }});
  workloads.push_back({"checkpoint_restore", [&setup] { return restore_case(setup); }});
}

}  // namespace bench
