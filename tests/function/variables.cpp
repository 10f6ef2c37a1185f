// Variables, tensor arrays, stacks, and positions that are data.
#include "function/fixture.hpp"

using dt::DType;
using dt::ErrorCode;

TEST_CASE_METHOD(Devices, "the first assignment fixes a variable, eagerly or inside a function") {
  const Variable v(cpu);
  const auto compiled = dt::compile(cpu, [](const Variable& target, const Tensor& x) { target.assign(x + 0.0); });
  const bool is_eager = GENERATE(true, false);
  const auto assign = [&](const Tensor& x) { is_eager ? v.assign(x) : compiled(v, x); };
  CHECK_FALSE(v.is_initialized());
  CHECK(error_code_of([&] { (void)v.read(); }) == ErrorCode::failed_precondition);
  CHECK_THROWS_WITH(v.assign_add(1.0), mentions("assign_add") && mentions("not initialised"));
  CHECK_THROWS_WITH(dt::compile(cpu, [&] { return v.read(); })(), mentions("not initialised"));

  assign(count({3, 2}, "x,y"));
  CHECK(v.dtype() == DType::f32);
  CHECK(v.shape() == dt::Shape{3, 2});
  CHECK(v.layout() == on("x,y"));
  for (const dt::Layout& layout : {on("y,-"), dt::Layout(other, "-,z")}) {
    assign(dt::distribute(cpu, tensor_of({3, 2}, {5, 4, 3, 2, 1, 0}), layout));
    CHECK(v.read().layout() == on("x,y"));
    CHECK(numbers(v.read()) == Numbers{5, 4, 3, 2, 1, 0});
  }
  CHECK_THROWS_WITH(assign(count({2, 3}, "x,y")), mentions("f32[3,2]") && mentions("f32[2,3]"));
  CHECK_THROWS_WITH(assign(count({3, 2}, "x,y", DType::f64)), mentions("f64"));
  CHECK_THROWS_WITH(v.declare_layout(on("y,x")), mentions("conflicts"));
  CHECK_NOTHROW(v.declare_layout(on("x,y")));
}

TEST_CASE_METHOD(Devices, "a declared layout holds from the first assignment") {
  const Variable v(cpu, on("y"));
  CHECK(v.layout() == on("y"));
  CHECK_THROWS_WITH(v.declare_layout(on("x")), mentions("conflicts"));
  CHECK_THROWS_WITH(v.assign(count({2, 2}, "x,y")), mentions("rank"));
  v.assign(count({3}, "x"));
  CHECK(v.read().layout() == on("y"));
}

TEST_CASE_METHOD(Devices, "a function that only updates variables runs, with its effects in program order") {
  const Variable a(vector({1, 2}));
  const Variable b(vector({10, 20}));
  const auto swap_and_add = dt::compile(cpu, [&] {
    const Tensor old = a.read();
    a.assign(b.read());
    b.assign(old);
    a.assign_add(b.read());
    b.assign_sub(a.read() * 2.0);
  });
  swap_and_add();
  CHECK(numbers(a.read()) == Numbers{11, 22});
  CHECK(numbers(b.read()) == Numbers{-21, -42});
  swap_and_add();
  CHECK(numbers(a.read()) == Numbers{-10, -20});
  CHECK(numbers(b.read()) == Numbers{31, 62});
}

TEST_CASE_METHOD(Devices, "one variable may reach a function in several ways") {
  const Variable a(vector({1}));
  const Variable b(vector({1}));
  const auto f = dt::compile(cpu, [&](const Variable& first, const Variable& second) {
    first.assign_add(1.0);
    second.assign(second.read() * 10.0);
    return a.read();
  });
  CHECK(numbers(f(a, b)) == Numbers{2});
  CHECK(numbers(f(b, a)) == Numbers{20});
  CHECK(numbers(f(a, a)) == Numbers{210});
  CHECK(numbers(f(b, b)) == Numbers{210});
  CHECK(numbers(b.read()) == Numbers{120});
}

TEST_CASE_METHOD(Devices, "a variable or stack that a function makes for itself starts afresh, with no new plan") {
  const auto f = dt::compile(cpu, [&](const Tensor& x) {
    const Variable total(x);
    const dt::TensorStack stack(cpu, 2);
    stack.push(x);
    total.assign_add(stack.pop());
    return total.read();
  });
  for (const double value : {1, 2, 3}) CHECK(numbers(f(vector({value}))) == Numbers{2 * value});
  CHECK(plans() == 1);
}

TEST_CASE_METHOD(Devices, "a function does not return a variable that it was given") {
  const auto f = dt::compile(cpu, [](const Variable& v) { return std::pair(v.read(), v); });
  CHECK_THROWS_WITH(f(Variable(vector({1}))), mentions("passed in") && mentions("read()"));
}

TEST_CASE_METHOD(Devices, "every kind of assignment takes values from another mesh") {
  const Variable v(count({4}, "x"));
  const Tensor far = dt::distribute(cpu, tensor_of({2}, {10, 20}), dt::Layout(other, "z"));
  v.assign_slice(far, dt::argmax(far), 0);
  v.assign_add(dt::sum(far));
  v.assign_sub(dt::concat({far, far}));
  CHECK(numbers(v.read()) == Numbers{20, 20, 40, 13});
  CHECK(v.layout() == on("x"));
}

TEST_CASE_METHOD(Devices, "updates are in place unless someone holds the buffer, and earlier reads never change") {
  const std::string layout = GENERATE("x,y", "-,x", "-,-");
  const Variable v(count({64, 64}, layout));
  const Tensor row = dt::ones(cpu, {1, 64}, on("-,-"));
  const auto compiled = dt::compile(cpu, [&](const Tensor& at) {
    v.assign_slice(row, at, 0);
    v.assign_sub(2.0);
  });
  const std::int64_t shard_bytes = v.read().local_shape(0).elements() * 4;
  CHECK(memory_used_by([&] { v.assign_add(3.0); }) == 0);
  CHECK(memory_used_by([&] { v.assign_sub(1.0); }) == 0);
  CHECK(memory_used_by([&] { v.assign_slice(row, 63, 0); }) < shard_bytes / 4);
  CHECK(memory_used_by([&] { compiled(62); }) < shard_bytes / 4);
  Numbers want = numbers(count({64, 64}, "-,-"));
  std::fill(want.end() - 128, want.end(), -1);
  CHECK(numbers(v.read()) == want);

  const Tensor held = v.read();
  const Tensor view = dt::transpose(dt::transpose(v.read()));
  const Variable twin(v.read());
  compiled(0);
  v.assign_add(1.0);
  for (const Tensor& earlier : {held, view, twin.read()}) CHECK(numbers(earlier) == want);
  const Tensor returned = dt::compile(cpu, [&] {
    Tensor old = twin.read();
    twin.assign_add(1.0);
    return old;
  })();
  twin.assign_add(twin.read());
  CHECK(numbers(returned) == want);
}

TEST_CASE_METHOD(Devices, "a write through a slice is not lost, and one out of range changes nothing", "[pitfall20]") {
  const Variable v(vector({1, 1, 1, 1, 1, 1}));
  const auto compiled =
      dt::compile(cpu, [&](const Tensor& update, const Tensor& start) { v.assign_slice(update, start, 0); });
  const bool is_eager = GENERATE(true, false);
  const auto write = [&](const Tensor& update, int start) {
    is_eager ? v.assign_slice(update, start, 0) : compiled(update, start);
  };
  write(vector({0, 0}), 2);
  CHECK(numbers(v.read()) == Numbers{1, 1, 0, 0, 1, 1});
  const std::int64_t before = plans();
  write(vector({7, 8}), 4);
  CHECK(plans() == before);
  for (const int start : {-1, 5, 6})
    CHECK(error_code_of([&] { write(vector({9, 9}), start); }) == ErrorCode::out_of_range);
  CHECK(numbers(v.read()) == Numbers{1, 1, 0, 0, 7, 8});
  CHECK(v.layout() == on("x"));
}

TEST_CASE_METHOD(Devices, "decoding with a cache builds one plan, and reads only the keys so far") {
  Random random(5);
  const auto draw = [&] { return dt::distribute(cpu, random_tensor(random, {1, 2, 5, 4}), on("-,x,-,-")); };
  const Tensors all{draw(), draw(), draw()};
  const Tensor want = dt::attention(all[0], all[1], all[2], {.causal = true});
  const Tensor unwritten = dt::full(cpu, {1, 2, 16, 4}, std::nan(""), on("-,x,-,-"));
  const Variable keys(unwritten);
  const Variable values(unwritten);
  const auto decode = dt::compile(cpu, [&](const Tensor& at) {
    keys.assign_slice(dt::dynamic_slice(all[1], at, 1, 2), at, 2);
    values.assign_slice(dt::dynamic_slice(all[2], at, 1, 2), at, 2);
    return dt::attention(dt::dynamic_slice(all[0], at, 1, 2), keys.read(), values.read(),
                         {.causal = true, .query_offset = at});
  });
  const std::int64_t before = plans();
  Tensors steps;
  for (int at = 0; at < 5; ++at) steps.push_back(decode(at));
  CHECK(plans() == before + 1);
  CHECK_CLOSE(dt::to_host(dt::concat(steps, 2)), dt::to_host(want));
  CHECK(error_code_of([&] { decode(5); }) == ErrorCode::out_of_range);
}

TEST_CASE_METHOD(Devices, "a tensor array is written and read by position") {
  const dt::TensorArray array(cpu, 3);
  const auto compiled = dt::compile(
      cpu, [](const dt::TensorArray<dt::Cpu>& to, const Tensor& at, const Tensor& x) { to.write(at, x + 0.0); });
  const bool is_eager = GENERATE(true, false);
  const auto write = [&](int at, const Tensor& x) { is_eager ? array.write(at, x) : compiled(array, at, x); };
  CHECK(array.capacity() == 3);
  CHECK_THROWS_WITH(array.read(0), mentions("holds nothing"));
  CHECK(error_code_of([&] { write(3, vector({1, 2, 3})); }) == ErrorCode::out_of_range);
  CHECK_FALSE(array.is_initialized());
  write(2, vector({1, 2, 3}));
  write(2, vector({4, 5, 6}));
  const Tensor last = array.read(2);
  const std::int64_t before = plans();
  write(0, vector({7, 8, 9}));
  CHECK(numbers(array.read(1)) == Numbers{0, 0, 0});
  CHECK(plans() == before);
  write(2, dt::distribute(cpu, counting({3}), dt::Layout(other, "z")));
  CHECK(numbers(last) == Numbers{4, 5, 6});
  CHECK(last.layout() == on("x"));
  CHECK(array.layout() == on("-,x"));
  CHECK(error_code_of([&] { (void)array.read(-1); }) == ErrorCode::out_of_range);
  CHECK_THROWS_WITH(write(0, vector({1, 2})), mentions("f32[3,3]") && mentions("f32[2]"));
  CHECK_THROWS_WITH(write(0, count({3}, "x", DType::f64)), mentions("f64"));
  CHECK(numbers(array.read_all()) == Numbers{7, 8, 9, 0, 0, 0, 0, 1, 2});
  CHECK(fmt::format("{}", array) == "tensor_array f32[3,3] with layout [-,x] on mesh {x=2,y=2}");
  CHECK_THROWS_WITH(dt::TensorArray(cpu, -1), mentions("capacity -1"));
}

TEST_CASE_METHOD(Devices, "a stack gives back the last push, and refuses to overflow or underflow") {
  const dt::TensorStack stack(cpu, 3);
  const auto compiled_push = dt::compile(cpu, [&](const Tensor& x) { stack.push(x); });
  const auto compiled_pop = dt::compile(cpu, [](const dt::TensorStack<dt::Cpu>& from) { return from.pop(); });
  const bool is_eager = GENERATE(true, false);
  const auto push = [&](double value) {
    is_eager ? stack.push(vector({value, -value})) : compiled_push(vector({value, -value}));
  };
  const auto pop = [&] { return is_eager ? stack.pop() : compiled_pop(stack); };
  CHECK(numbers(stack.size()) == Numbers{0});
  CHECK(error_code_of(pop) == ErrorCode::out_of_range);
  push(1);
  push(2);
  const Tensor top = pop();
  const std::int64_t before = plans();
  push(3);
  push(4);
  CHECK(error_code_of([&] { push(5); }) == ErrorCode::out_of_range);
  CHECK(numbers(stack.size()) == Numbers{3});
  for (const double want : {4, 3, 1}) CHECK(numbers(pop()) == Numbers{want, -want});
  CHECK(error_code_of(pop) == ErrorCode::out_of_range);
  CHECK(plans() == before);
  CHECK(numbers(stack.size()) == Numbers{0});
  CHECK(numbers(top) == Numbers{2, -2});
  CHECK(top.layout() == on("x"));
  CHECK(error_code_of([&] { dt::compile(cpu, [&] { stack.pop(); })(); }) == ErrorCode::out_of_range);
  CHECK(fmt::format("{}", stack) == "stack f32[3,2] with layout [-,x] on mesh {x=2,y=2}");
}

TEST_CASE_METHOD(Devices, "a fresh stack works within one function") {
  const auto reverse = dt::compile(cpu, [](const dt::TensorStack<dt::Cpu>& stack, const Tensor& x) {
    for (int i = 0; i < 3; ++i) stack.push(x + i);
    const Tensor last = stack.pop();
    return Tensors{last, stack.pop(), stack.size()};
  });
  const Tensors got = reverse(dt::TensorStack(cpu, 3), vector({10}));
  CHECK(numbers(got[0]) == Numbers{12});
  CHECK(numbers(got[1]) == Numbers{11});
  CHECK(numbers(got[2]) == Numbers{1});
}

namespace {

/// Random reads and writes of square variables, which may be on different meshes. Returns what was read on the way.
Tensors shuffle_variables(const std::vector<Variable>& variables, std::uint64_t seed) {
  Random random(seed);
  const auto pick = [&](const auto& list) { return list[random.between(0, static_cast<int>(list.size()) - 1)]; };
  Tensors seen{variables[0].read()};
  for (int step = random.between(1, 8); step > 0; --step) {
    const Variable target = pick(variables);
    const int axis = random.between(0, 1);
    Tensor x = random.between(0, 3) == 0 ? pick(seen) : pick(variables).read();
    if (x.mesh() != target.layout().mesh()) x = dt::copy_to_mesh(x, target.layout());
    const Tensors forms{x, dt::transpose(x), dt::flip(x, {axis}), dt::roll(x, 1, axis), x * 2 + 1, dt::cumsum(x, axis)};
    x = pick(forms);
    switch (random.between(0, 5)) {
      case 0:
        target.assign(x);
        break;
      case 1:
        target.assign_add(x);
        break;
      case 2:
        target.assign_sub(dt::slice_axis(x, axis, 1, 2));
        break;
      case 3:
        seen.push_back(x);
        break;
      default:
        target.assign_slice(dt::slice_axis(x, axis, 1, 3), random.between(0, 3), axis);
    }
  }
  return {seen.begin() + random.between(0, 1), seen.end()};
}

}  // namespace

TEST_CASE_METHOD(Devices, "random effects on variables are those of one device, and explain foresees their traffic") {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    Random random(~seed);
    const std::vector<dt::Mesh> meshes{random_mesh(random, 6), random_mesh(random, 6)};
    std::vector<Variable> whole;
    std::vector<Variable> eager;
    std::vector<Variable> traced;
    for (int i = 0; i < 3; ++i) {
      const dt::HostTensor host = random_tensor(random, {5, 5}, DType::i64);
      const dt::Layout layout = random_layout(random, meshes[i / 2 * (seed % 2)], 2);
      const dt::MemoryOrder order = random.between(0, 3) == 0 ? dt::MemoryOrder({1, 0}) : dt::MemoryOrder();
      whole.emplace_back(dt::broadcast(cpu, host, dt::Mesh("")));
      for (auto* list : {&eager, &traced})
        list->emplace_back(dt::relayout(dt::distribute(cpu, host, layout), layout, order));
    }
    const auto f = dt::compile(cpu, [seed](const std::vector<Variable>& all) { return shuffle_variables(all, seed); });
    std::vector<dt::HostTensor> want;
    Tensors got_eagerly;
    Tensors got_compiled;
    for (int call = 0; call < 2; ++call) {
      CAPTURE(seed, call);
      for (const Tensor& x : shuffle_variables(whole, seed)) want.push_back(dt::to_host(x));
      for (const Tensor& x : shuffle_variables(eager, seed)) got_eagerly.push_back(x);
      const std::int64_t foreseen = dt::explain(f, traced).bytes_moved;
      REQUIRE(bytes_moved_by([&] { std::ranges::copy(f(traced), std::back_inserter(got_compiled)); }) == foreseen);
    }
    for (int i = 0; i < 3; ++i) {
      want.push_back(dt::to_host(whole[i].read()));
      got_eagerly.push_back(eager[i].read());
      got_compiled.push_back(traced[i].read());
    }
    for (std::size_t i = 0; i < want.size(); ++i) {
      CAPTURE(seed, i);
      REQUIRE(dt::to_host(got_eagerly[i]) == want[i]);
      REQUIRE(dt::to_host(got_compiled[i]) == want[i]);
    }
  }
}
