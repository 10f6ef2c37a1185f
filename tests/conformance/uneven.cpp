#include "conformance/suites.hpp"

namespace dtensor::conformance {

Suite uneven_suite() {
  return json_lines("uneven.jsonl", [](const Json& test) {
    const Mesh mesh = read_mesh(test.at("axes"));
    const Layout layout = read_layout(mesh, test.at("spec"));
    if (std::ssize(test.at("boxes")) != mesh.size()) throw Failure("mesh {{{}}} needs a box for each device", mesh);
    for (const DeviceId device : mesh.devices()) {
      const Box got = layout.box_of(read_shape(test.at("shape")), device);
      const Box want = read_box(test.at("boxes").at(device));
      if (got != want) throw Failure("{}: device {} has {}, want {}", detail::describe(layout), device, got, want);
    }
  });
}

}  // namespace dtensor::conformance
