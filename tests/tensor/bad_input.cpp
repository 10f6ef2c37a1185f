// A wrong call throws an Error that names the op, the values at fault and the way out, and harms nothing.
#include <dtensor/dtensor.hpp>

#include "support/testing.hpp"

namespace {

using dt::ErrorCode;
using dt::Layout;
using dt::Mesh;
using Tensor = dt::TensorWithLayout<dt::Cpu>;

constexpr std::int64_t huge = std::int64_t{1} << 40U;
constexpr std::int64_t largest = std::numeric_limits<std::int64_t>::max();

struct Refusals {
  dt::Runtime<dt::Cpu> cpu{{.devices = 4}};
  Mesh mesh{"x=2,y=2"};
  Layout rows{mesh, "x,-"};
  Tensor x = dt::distribute(cpu, counting({3, 2}), rows);

  /// The message starts with the first of `words` and has the others.
  void refuses(ErrorCode code, const std::vector<std::string>& words, const std::function<void()>& call) const {
    CAPTURE(words);
    const std::vector<std::int64_t> held = cpu.stats().bytes_held;
    try {
      call();
      FAIL_CHECK("the call threw nothing");
    } catch (const dt::Error& error) {
      const std::string message = error.what();
      INFO(message);
      CHECK(error.code() == code);
      CHECK(message.starts_with(words[0] + ":"));
      for (const std::string& word : words) CHECK_THAT(message, mentions(word));
    }
    CHECK(cpu.stats().bytes_held == held);
    CHECK(dt::to_host(dt::sum(x)).item<int>() == 15);
  }

  /// The same, eagerly and while tracing.
  void op_refuses(ErrorCode code, const std::vector<std::string>& words,
                  const std::function<Tensor(const Tensor&)>& op) const {
    refuses(code, words, [&] { op(x); });
    INFO("compiled");
    refuses(code, words, [&] { dt::compile(cpu, op)(x); });
  }
};

constexpr ErrorCode invalid = ErrorCode::invalid_argument;

}  // namespace

TEST_CASE_METHOD(Refusals, "an unknown or repeated axis is refused", "[errors]") {
  refuses(invalid, {"Layout", "z", "x=2,y=2"}, [&] { Layout(mesh, "z,-"); });
  refuses(invalid, {"Layout", "x", "twice"}, [&] { Layout(mesh, "x,x"); });
  refuses(invalid, {"Mesh", "x", "twice"}, [&] { Mesh("x=2,x=2"); });
  op_refuses(invalid, {"sum", "axis 2", "[3,2]", "Use"}, [](const Tensor& t) { return dt::sum(t, {2}); });
  op_refuses(invalid, {"sum", "twice", "[3,2]"}, [](const Tensor& t) { return dt::sum(t, {1, -1}); });
  op_refuses(invalid, {"transpose", "[3,2]"}, [](const Tensor& t) { return dt::transpose(t, {0, 0}); });
}

TEST_CASE_METHOD(Refusals, "a wrong rank or shape is refused", "[errors]") {
  const Layout vector(mesh, "x");
  refuses(invalid, {"distribute", "[3,2]", "[x]", "rank 1", "rank 2"}, [&] {
    dt::distribute(cpu, counting({3, 2}), vector);
  });
  op_refuses(invalid, {"relayout", "[3,2]", "[x]"}, [&](const Tensor& t) { return dt::relayout(t, vector); });
  op_refuses(invalid, {"copy_to_mesh", "[3,2]", "[x]"}, [&](const Tensor& t) { return dt::copy_to_mesh(t, vector); });
  op_refuses(invalid, {"zeros", "[3,2]", "[x]"}, [&](const Tensor& t) { return dt::zeros(cpu, t.shape(), vector); });
  op_refuses(invalid, {"matmul", "[3,2]"}, [](const Tensor& t) { return dt::matmul(t, t); });
  op_refuses(invalid, {"add", "[3,2]", "[2,3]"}, [](const Tensor& t) { return t + dt::transpose(t); });
  op_refuses(invalid, {"multiply", "i32", "astype"},
             [](const Tensor& t) { return dt::astype(t, dt::DType::i32) * 2.0; });
}

TEST_CASE_METHOD(Refusals, "mixed meshes and mixed runtimes are refused", "[errors]") {
  const Layout elsewhere(Mesh("z=3"), "z,-");
  const Tensor other = dt::copy_to_mesh(x, elsewhere);
  op_refuses(invalid, {"add", "x=2,y=2", "z=3", "copy_to_mesh"}, [&](const Tensor& t) { return t + other; });
  op_refuses(invalid, {"concat", "x=2,y=2", "z=3", "copy_to_mesh"}, [&](const Tensor& t) {
    return dt::concat({t, other});
  });
  op_refuses(invalid, {"relayout", "x=2,y=2", "z=3", "copy_to_mesh"},
             [&](const Tensor& t) { return dt::relayout(t, elsewhere); });

  const Tensor foreign = dt::zeros(dt::Runtime<dt::Cpu>({.devices = 4}), {3, 2}, rows);
  op_refuses(invalid, {"add", "runtime"}, [&](const Tensor& t) { return t + foreign; });
}

TEST_CASE_METHOD(Refusals, "a device that the runtime lacks is refused", "[errors]") {
  const Layout beyond(Mesh("x=2", {1, 7}), "x,-");
  const auto words = [](const char* op) {
    return std::vector<std::string>{op, "device 7", "4 devices", ".devices = 8"};
  };
  refuses(invalid, words("distribute"), [&] { dt::distribute(cpu, counting({3, 2}), beyond); });
  refuses(invalid, words("broadcast"), [&] { dt::broadcast(cpu, counting({3}), beyond.mesh()); });
  refuses(invalid, words("pack"), [&] { dt::pack(cpu, {counting({1, 1}), counting({1, 1})}, beyond); });
  refuses(invalid, words("device_ids"), [&] { dt::device_ids(cpu, beyond.mesh()); });
  refuses(invalid, words("declare_layout"), [&] { dt::ResourceWithLayout<dt::Cpu>(cpu, beyond); });
  op_refuses(invalid, words("copy_to_mesh"), [&](const Tensor& t) { return dt::copy_to_mesh(t, beyond); });
  op_refuses(invalid, words("ones"), [&](const Tensor& t) { return dt::ones(cpu, t.shape(), beyond); });
}

TEST_CASE_METHOD(Refusals, "sizes that are negative or overflow are refused", "[errors]") {
  constexpr ErrorCode range = ErrorCode::out_of_range;
  const auto nothing = [](const dt::Box& /*box*/, std::span<std::byte> /*out*/) {};
  refuses(range, {"distribute", "1099511627776"}, [&] {
    dt::distribute(cpu, {huge, huge}, dt::DType::u8, rows, nothing);
  });
  refuses(range, {"zeros", "1099511627776"}, [&] { dt::zeros(cpu, {huge, huge}, rows); });
  refuses(invalid, {"zeros", "-1"}, [&] { dt::zeros(cpu, {-1, 2}, rows); });
  op_refuses(range, {"broadcast_to", "1099511627776"}, [](const Tensor& t) {
    return dt::broadcast_to(t, {huge, huge, 3, 2});
  });
  op_refuses(range, {"pad", "[3,2]"}, [](const Tensor& t) { return dt::pad(t, {{largest, largest}, {0, 0}}); });
  op_refuses(range, {"repeat", "[3,2]"}, [](const Tensor& t) { return dt::repeat(t, largest, 0); });
  // This product wraps round to 6.
  op_refuses(range, {"reshape", "[3,2]"}, [](const Tensor& t) { return dt::reshape(t, {(largest >> 1U) + 4, 2, 1}); });
  refuses(range, {"zeros", "32"}, [&] { dt::zeros(cpu, dt::Shape::filled(33, 1), rows); });
}

TEST_CASE_METHOD(Refusals, "memory that cannot be had is refused", "[errors]") {
  constexpr ErrorCode memory = ErrorCode::out_of_memory;
  const auto nothing = [](const dt::Box& /*box*/, std::span<std::byte> /*out*/) {};
  refuses(memory, {"distribute", "bytes", "device 0", "more devices"}, [&] {
    dt::distribute(cpu, {huge, 1024}, dt::DType::f32, rows, nothing);
  });
  refuses(memory, {"zeros", "bytes", "device 0", "more devices"}, [&] { dt::zeros(cpu, {huge, 1024}, rows); });
  const auto outer = [](const Tensor& t) { return dt::cumsum(dt::broadcast_to(t, {huge, 64, 3, 2}), 0); };
  refuses(memory, {"call", "bytes", "more devices"}, [&] { dt::compile(cpu, outer)(x); });
}

TEST_CASE_METHOD(Refusals, "a tensor with no data is not read", "[errors]") {
  constexpr ErrorCode state = ErrorCode::failed_precondition;
  op_refuses(state, {"add", "no value"}, [](const Tensor& t) { return t + Tensor(); });
  refuses(state, {"to_host", "no value"}, [] { dt::to_host(Tensor()); });
  refuses(state, {"to_host", "traced", "Return it"},
          [&] { dt::compile(cpu, [](const Tensor& t) { dt::to_host(t); })(x); });

  Tensor escaped;
  dt::compile(cpu, [&](const Tensor& t) { escaped = t + 1; })(x);
  op_refuses(state, {"add", "traced"}, [&](const Tensor& t) { return t + escaped; });

  const dt::Runtime<dt::DryRun> dry({.devices = 4});
  refuses(state, {"to_host", "f32[3,2]"}, [&] { dt::to_host(dt::zeros(dry, {3, 2}, rows)); });
}

TEST_CASE_METHOD(Refusals, "options out of range make no runtime", "[errors]") {
  using Runtime = dt::Runtime<dt::Cpu>;
  constexpr ErrorCode range = ErrorCode::out_of_range;
  refuses(range, {"Runtime", "devices is 0", "Use"}, [] { Runtime({.devices = 0}); });
  refuses(range, {"Runtime", "devices is 2000000000", "Use"}, [] { Runtime({.devices = 2000000000}); });
  refuses(range, {"Runtime", "threads is -1"}, [] { Runtime({.threads = -1}); });
  refuses(range, {"Runtime", "max_cached_plans is -1"}, [] { Runtime({.max_cached_plans = -1}); });
  refuses(range, {"Runtime", "max_pooled_bytes is -1"}, [] { Runtime({.max_pooled_bytes = -1}); });
}
