// A user's program on dtensor::onnx. It exits with 0 if a model of one Relu gives the right answer on two devices.
#include <dtensor/dtensor.hpp>
#include <dtensor/onnx.hpp>
#include <fstream>

namespace dt = dtensor;

namespace {

/// A short field of a protobuf message.
std::string field(int number, const std::string& bytes) {
  return std::string{static_cast<char>(number * 8 + 2), static_cast<char>(bytes.size())} + bytes;
}

}  // namespace

int main() {
  const std::string two_floats = field(2, field(1, "\x08\x01" + field(2, field(1, "\x08\x02"))));
  const std::string graph = field(1, field(1, "x") + field(2, "y") + field(4, "Relu")) +
                            field(11, field(1, "x") + two_floats) + field(12, field(1, "y") + two_floats);
  std::ofstream("relu.onnx", std::ios::binary) << "\x08\x08" << field(8, "\x10\x0d") << field(7, graph);

  const dt::Runtime<dt::Cpu> cpu({.devices = 2});
  const dt::onnx::Session session(cpu, dt::onnx::Model("relu.onnx"), dt::Mesh("x=2"));
  const auto outputs = session.run({{"x", dt::HostTensor({2}, std::vector<float>{-1, 2})}});
  return dt::to_host(outputs.at("y")) == dt::HostTensor({2}, std::vector<float>{0, 2}) ? 0 : 1;
}
