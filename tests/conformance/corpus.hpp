// A corpus is a folder of files; a suite turns one of them into cases.
#pragma once
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>

#include "support/helpers.hpp"

namespace dtensor::conformance {

using Json = nlohmann::json;
using Path = std::filesystem::path;

struct Case {
  std::string id;
  /// Fails by throwing.
  std::function<void()> check;
};

struct Suite {
  /// The file or folder in the corpus.
  std::string name;
  /// Takes the path of that file or folder.
  std::function<std::vector<Case>(const Path&)> load;
};

/// A suite with a case for each line of the file `name`. A line that is not JSON with an id is a case that fails.
Suite json_lines(const std::string& name, const std::function<void(const Json&)>& check);

/// A wrong answer or a malformed case. It is not an Error, so that it never passes for the library's refusal.
class Failure : public std::runtime_error {
 public:
  template <class... Args>
  explicit Failure(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

/// Throws Failure, naming `what`, unless `got` matches `want`. By default it must be exact.
void require_match(std::string_view what, const HostTensor& got, const HostTensor& want,
                   testing::Tolerance tolerance = {.rtol = 0, .atol = 0});

/// A bool, an integer, a float, "nan", "inf" or "-inf".
Scalar read_number(const Json& number);
/// [size, ...].
Shape read_shape(const Json& sizes);
/// {"dtype", "shape", "data"}; zeros if there is no data.
HostTensor read_tensor(const Json& tensor);
/// [[name, size], ...].
Mesh read_mesh(const Json& axes, std::vector<DeviceId> devices = {});
/// [[axis, ...], ...].
Layout read_layout(const Mesh& mesh, const Json& spec);
/// [[start, stop], ...].
Box read_box(const Json& intervals);

}  // namespace dtensor::conformance
