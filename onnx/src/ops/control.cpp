// If, Loop and Scan as the library's control flow. ONNX also lets shapes differ between branches and between rounds;
// then the condition is read, and only what it chooses is traced.
#include <dtensor/function/control.hpp>

#include "../call.hpp"

namespace dtensor::onnx::detail {
namespace {

using TensorList = std::vector<Tensor>;

TensorList held(const Call& c, std::span<const Value> values) {
  TensorList tensors;
  for (const Value& value : values) tensors.push_back(c.place.hold(value));
  return tensors;
}

Values appended(Values values, const TensorList& more) {
  values.insert(values.end(), more.begin(), more.end());
  return values;
}

Values inputs_of(const Call& c, int first, int stop) {
  Values values;
  for (int i = first; i < stop; ++i) values.push_back(c.value(i));
  return values;
}

bool are_alike(std::span<const Value> a, std::span<const Value> b) {
  return std::ranges::equal(
      a, b, [](const Value& x, const Value& y) { return x.shape() == y.shape() && x.dtype() == y.dtype(); });
}

bool is_true(const Call& c, const Value& flag) { return c.place.read(flag, "its condition").item<bool>(); }

Values branched(const Call& c) {
  const Graph& yes = c.graph("then_branch");
  const Graph& no = c.graph("else_branch");
  if (!c.value(0).known && (c.place.kind != Place::Kind::eager || c[0].is_traced())) {
    const std::optional<Values> first = c.interpreter.probe(yes, {});
    const std::optional<Values> second = first ? c.interpreter.probe(no, {}) : std::nullopt;
    if (second && are_alike(*first, *second)) {
      if (c.place.kind == Place::Kind::shapes_only) return appended({}, held(c, *first));
      return appended({}, cond(
                              c[0], [&] { return held(c, c.interpreter.run(yes, {})); },
                              [&] { return held(c, c.interpreter.run(no, {})); }));
    }
  }
  return c.interpreter.run(is_true(c, c.value(0)) ? yes : no, {});
}

/// The body takes the round, the condition and the carries, and gives the condition, the carries and what is stacked.
class LoopCall {
 public:
  explicit LoopCall(const Call& c) : c_(c), body_(c.graph("body")), first_(inputs_of(c, 2, c.size())) {
    if (body_.outputs.size() <= first_.size()) throw Error(ErrorCode::corrupt_data, "its body has too few outputs.");
    if (!c.has(0) && !c.has(1)) throw Error("it has neither a count nor a condition, and so would never end.");
    sample_ = c.interpreter.probe(body_, appended({c.filled({}, 0, DType::i64), truth()}, held(c, first_)));
  }

  [[nodiscard]] Values run() const {
    if (!sample_ || !are_alike(first_, carries_of(*sample_))) return unrolled();
    const auto is_always = [](const Value& flag) { return flag.known && flag.known->item<bool>(); };
    const bool is_counted =
        c_.has(0) && c_.value(0).known && (!c_.has(1) || (is_always(c_.value(1)) && is_always(sample_->at(0))));
    if (is_counted) return counted(std::max<std::int64_t>(c_.integer(0), 0));
    return stacked_of(*sample_).empty() ? until_false() : unrolled();
  }

 private:
  static constexpr std::int64_t most_traced_rounds = 10'000;

  static Value truth() { return HostTensor({}, {true}); }
  [[nodiscard]] std::span<const Value> carries_of(const Values& results) const {
    return std::span(results).subspan(1, first_.size());
  }
  [[nodiscard]] std::span<const Value> stacked_of(const Values& results) const {
    return std::span(results).subspan(1 + first_.size());
  }

  [[nodiscard]] Values run_round(const Value& round, const Values& carries) const {
    Values inputs{round, truth()};
    inputs.insert(inputs.end(), carries.begin(), carries.end());
    return c_.interpreter.run(body_, inputs, &round);
  }

  [[nodiscard]] Values counted(std::int64_t rounds) const {
    using Numbered = std::pair<Tensor, TensorList>;
    const auto step = [&](const Numbered& carries, const TensorList& /*slices*/) {
      const Values results = run_round(carries.first, appended({}, carries.second));
      return std::pair(Numbered(carries.first + 1, held(c_, carries_of(results))), held(c_, stacked_of(results)));
    };
    const auto [last, stacks] =
        scan(step, Numbered(c_.filled({}, 0, DType::i64), held(c_, first_)), TensorList(), {.length = rounds});
    return appended(appended({}, last.second), stacks);
  }

  [[nodiscard]] Values until_false() const {
    struct State {
      Tensor round, goes_on;
      TensorList carries;
    };
    const auto test = [&](const State& state) {
      return c_.has(0) ? state.goes_on && state.round < reshape(c_[0], {}) : state.goes_on;
    };
    const auto step = [&](const State& state) {
      const Values results = run_round(state.round, appended({}, state.carries));
      const Tensor goes_on = c_.has(1) ? reshape(c_.place.hold(results[0]), {}) : state.goes_on;
      return State{state.round + 1, goes_on, held(c_, carries_of(results))};
    };
    const Tensor starts = reshape(c_.place.hold(c_.has(1) ? c_.value(1) : truth()), {});
    return appended({}, while_loop(test, step, State{c_.filled({}, 0, DType::i64), starts, held(c_, first_)}).carries);
  }

  [[nodiscard]] Values unrolled() const {
    const std::int64_t rounds = c_.has(0) ? c_.integer(0) : std::numeric_limits<std::int64_t>::max();
    Values carries = first_;
    std::vector<TensorList> stacks(body_.outputs.size() - 1 - first_.size());
    bool goes_on = !c_.has(1) || is_true(c_, c_.value(1));
    for (std::int64_t round = 0; round < rounds && goes_on; ++round) {
      if (round == most_traced_rounds && c_.place.kind != Place::Kind::eager) {
        throw DataNeeded(
            fmt::format("its rounds differ, and over {} cannot be traced. Call the model outside compile.", round));
      }
      const Values results = run_round(HostTensor({}, {round}), carries);
      carries.assign(carries_of(results).begin(), carries_of(results).end());
      for (std::size_t i = 0; i < stacks.size(); ++i) stacks[i].push_back(c_.place.hold(stacked_of(results)[i]));
      goes_on = !c_.has(1) || is_true(c_, results[0]);
    }
    for (std::size_t i = 0; i < stacks.size(); ++i) {
      const Value like = sample_ ? stacked_of(*sample_)[i] : HostTensor({}, {0.0F});
      carries.emplace_back(stacks[i].empty() ? c_.filled(joined({0}, like.shape()), 0, like.dtype())
                                             : stack(stacks[i]));
    }
    return carries;
  }

  const Call& c_;
  const Graph& body_;
  Values first_;
  /// The shapes that a round gives, if it can be traced without data.
  std::optional<Values> sample_;
};

Values scanned(const Call& c) {
  const Graph& body = c.graph("body");
  const std::int64_t count = c.count("num_scan_inputs");
  if (count > c.size() || std::ssize(body.outputs) < c.size() - count) {
    throw Error(ErrorCode::corrupt_data, "its inputs, its body and num_scan_inputs do not fit together.");
  }
  const int carried = c.size() - static_cast<int>(count);
  const auto setting = [&](std::string_view name, int i) {
    const std::optional<Shape> given = c.find<Shape>(name);
    return given ? static_cast<int>((*given)[i]) : 0;
  };
  TensorList xs;
  for (int i = 0; i < count; ++i) {
    const Tensor x = moveaxis(c[carried + i], setting("scan_input_axes", i), 0);
    xs.push_back(setting("scan_input_directions", i) != 0 ? flip(x, 0) : x);
  }
  const auto step = [&](const TensorList& carries, const std::pair<TensorList, Tensor>& slices_and_round) {
    const Value round = slices_and_round.second;
    const Values results = c.interpreter.run(body, appended(appended({}, carries), slices_and_round.first), &round);
    return std::pair(held(c, std::span(results).first(carried)), held(c, std::span(results).subspan(carried)));
  };
  auto [last, ys] = scan(step, held(c, inputs_of(c, 0, carried)), std::pair(xs, c.counting(xs[0].size(0))));
  for (int i = 0; i < std::ssize(ys); ++i) {
    ys[i] =
        moveaxis(setting("scan_output_directions", i) != 0 ? flip(ys[i], 0) : ys[i], 0, setting("scan_output_axes", i));
  }
  return appended(appended({}, last), ys);
}

}  // namespace

Ops control_ops() {
  return {
      {"If", 1, branched, {.steering = {0}, .note = "Needs its condition only if the branches differ in shape"}},
      {"Loop",
       1,
       [](const Call& c) { return LoopCall(c).run(); },
       {.steering = {0, 1}, .note = "Unrolled if its rounds differ in shape, or if data ends one that stacks results"}},
      {"Scan", 9, scanned},
  };
}

}  // namespace dtensor::onnx::detail
