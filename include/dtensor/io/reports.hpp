// Reports and profiles in formats for other programs.
#pragma once
#include <dtensor/runtime/report.hpp>
#include <memory>

namespace dtensor {

/// An object with the members of `Report`, by the same names. Layouts and meshes are in their text form.
std::string to_json(const Report& report);

/// A page that needs no other file: the costs, and drawings of which device holds what.
std::string to_html(const Report& report);

/// While it lives, it records when each device works on each op that this thread calls. It then writes a Chrome trace,
/// with a track for each device, which chrome://tracing and Perfetto open.
class [[nodiscard]] ProfileScope {
 public:
  /// Throws Error if `path` cannot be written.
  explicit ProfileScope(const std::string& path);
  ProfileScope(const ProfileScope&) = delete;
  ProfileScope& operator=(const ProfileScope&) = delete;
  /// Finishes, and can only print a failure.
  ~ProfileScope();

  /// Stops recording and completes the file. Throws Error if that fails.
  void finish();

 private:
  class Recorder;
  std::unique_ptr<Recorder> recorder_;
};

}  // namespace dtensor
