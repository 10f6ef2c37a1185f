// Principal components of a tall .npy file. Each device reads and holds only its own rows, and what the devices
// exchange is square in the number of columns, however many rows there are.
#include <numeric>

#include "common/backends.hpp"

namespace dt = dtensor;

namespace {

struct Settings {
  std::string file;
  std::string output;
  int components = 5;
  std::int64_t rows = 100'000;
};

/// Three directions of deviation 8, 4 and 2 among 24 columns, with noise of deviation 0.1 and a mean of 5.
template <dt::Backend B>
dt::TensorWithLayout<B> made_up_samples(const dt::Runtime<B>& runtime, std::int64_t count, const dt::Layout& rows) {
  constexpr std::int64_t columns = 24;
  const auto keys = dt::random::split(dt::random::key(runtime, 0, rows.mesh()), 3);
  const auto deviations = dt::broadcast(runtime, dt::HostTensor({3}, {8.0F, 4.0F, 2.0F}), rows.mesh());
  const auto directions = dt::linalg::qr(dt::random::normal(keys[0], {columns, 3})).q;
  const auto signal = dt::linear(dt::random::normal(keys[1], {count, 3}, {.layout = rows}) * deviations, directions);
  return signal + dt::random::normal(keys[2], {count, columns}, {.mean = 5, .stddev = 0.1, .layout = rows});
}

template <dt::Backend B>
dt::TensorWithLayout<B> samples_in(const dt::Runtime<B>& runtime, const std::string& path, const dt::Layout& rows) {
  const dt::Checkpoint file(path);
  const std::vector<dt::TensorInfo> arrays = file.tensors();
  if (arrays.size() != 1)
    throw dt::Error("'{}' holds {} arrays. Give a .npy file, which has one.", path, arrays.size());
  const dt::TensorInfo& array = arrays[0];
  if (array.shape.rank() != 2 || array.shape[0] < 2 || array.shape[1] < 1) {
    throw dt::Error("'{}' has shape {}. Give a matrix of two or more samples, one in each row.", path, array.shape);
  }
  return file.load(runtime, array.name, rows);
}

template <dt::Backend B>
void analyse(const dt::Runtime<B>& runtime, const Settings& settings) {
  using Tensor = dt::TensorWithLayout<B>;
  const dt::Layout rows(dt::Mesh({{"rows", runtime.device_count()}}), "rows,-");
  const Tensor samples =
      settings.file.empty() ? made_up_samples(runtime, settings.rows, rows) : samples_in(runtime, settings.file, rows);
  const std::int64_t count = std::min<std::int64_t>({settings.components, samples.size(0), samples.size(1)});

  // The covariance matrix would square the condition number, and lose the small components.
  const auto pca = dt::compile(runtime, [&](const Tensor& x) {
    // The singular values grow with the number of rows, past what f16 holds.
    const Tensor wide = dt::astype(x, dt::promote(x.dtype(), dt::DType::f32));
    const Tensor mean = dt::mean(wide, 0);
    const auto [u, s, vh] = dt::linalg::svd(wide - mean);
    const Tensor components = dt::slice_axis(vh, 0, 0, count);
    return std::tuple(mean, dt::square(dt::astype(s, dt::DType::f64)) / (x.size(0) - 1), components);
  });
  const dt::Report costs = dt::explain(pca, samples);
  const auto [mean, variances, components] = pca(samples);
  const auto all = dt::to_host(variances).template values<double>();
  const double total = std::accumulate(all.begin(), all.end(), 0.0);
  if (!std::isfinite(total)) throw dt::Error("the samples hold NaN or an infinity. Drop or fill in those rows first.");
  if (!settings.output.empty()) {
    const Tensor scores = dt::linear(samples - mean, dt::conj(components));
    dt::save(settings.output,
             {{"mean", mean}, {"variances", variances}, {"components", components}, {"scores", scores}},
             {.format = dt::FileFormat::npy});
  }

  if (!examples::speaks(runtime)) return;
  fmt::print("{} samples of {} features, at most {} of them on each of {} devices.\n", samples.size(0), samples.size(1),
             rows.local_shape(samples.shape(), 0)[0], runtime.device_count());
  fmt::print("component  deviation  share of variance\n");
  for (std::int64_t i = 0; i < count; ++i)
    fmt::print("{:9}  {:9.4g}  {:16.2f}%\n", i + 1, std::sqrt(all[i]), total > 0 ? 100 * all[i] / total : 0);
  fmt::print("The analysis moved {} bytes between devices; the samples have {}.\n", costs.bytes_moved,
             samples.shape().elements() * size_of(samples.dtype()));
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  std::string backend;
  int devices = 4;
  examples::CommandLine command_line("Finds the principal components of samples that are split over devices.");
  command_line.operand("input", "FILE", settings.file, "A .npy file with a sample in each row; else they are made up");
  command_line.text("output", "FOLDER", settings.output, "Gets mean, variances, components and scores as .npy files");
  command_line.integer("components", settings.components, "How many to keep, at most");
  command_line.integer("rows", settings.rows, "Samples to make up, without a file", 2);
  command_line.integer("devices", devices, "Devices that share the rows");
  examples::add_backend_option(command_line, backend);
  return command_line.run(argc, argv, [&] {
    examples::with_runtime(backend, {.devices = devices}, [&](const auto& runtime) { analyse(runtime, settings); });
  });
}
