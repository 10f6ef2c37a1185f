// The suites of other libraries' files and strings.
#include <dtensor/io/checkpoint.hpp>
#include <dtensor/runtime/dry_run.hpp>
#include <dtensor/sharding/tensorflow_text.hpp>
#include <dtensor/sharding/xla_text.hpp>
#include <dtensor/tensor/data.hpp>
#include <fstream>
#include <set>

#include "conformance/suites.hpp"

namespace dtensor::conformance {
namespace {

constexpr int device_count = 8;

template <class T>
void require_equal(std::string_view what, const T& got, const std::type_identity_t<T>& want) {
  if (got != want) throw Failure("{}: got {}, want {}", what, got, want);
}

void require_refused(std::string_view what, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error&) {
    return;
  }
  throw Failure("not refused: {}", what);
}

Json read_json(const Path& path) { return Json::parse(std::ifstream(path)); }

/// Where tensors are loaded. The runtime's backend is only a tag.
struct Loader {
  Runtime<DryRun> runtime;
  testing::Random random;
};

/// A suite with a case for each folder in the folder `name`.
Suite folders(const std::string& name, const RuntimeMaker& make_runtime, std::uint64_t seed,
              void (*check)(const Path&, Loader&)) {
  return {name, [=](const Path& parent) {
            std::set<Path> paths;
            for (const auto& entry : std::filesystem::directory_iterator(parent)) {
              if (entry.is_directory()) paths.insert(entry.path());
            }
            std::vector<Case> cases;
            for (const Path& path : paths) {
              cases.push_back(
                  {path.filename(), [=] {
                     Loader loader{Runtime<DryRun>(engine_of(make_runtime(device_count))), testing::Random(seed)};
                     check(path, loader);
                   }});
            }
            return cases;
          }};
}

/// Reads a tensor into host memory, and loads it under a few layouts.
void require_loads(const Checkpoint& file, const std::string& name, const LoadOptions& options, const HostTensor& want,
                   Loader& loader) {
  auto& [runtime, random] = loader;
  require_match(name, file.read(name, options), want);
  for (int i = 0; i < 4; ++i) {
    const Layout layout =
        testing::random_layout(random, testing::random_mesh(random, device_count), want.shape().rank());
    for (const LocalShard& shard : local_shards(file.load(runtime, name, layout, options))) {
      require_match(fmt::format("{} with {}", name, detail::describe(layout)), shard.data,
                    testing::part_of(want, shard.box));
    }
  }
}

void require_names(const Checkpoint& file, const Json& tensors) {
  require_equal("the number of tensors", file.names().size(), tensors.size());
}

void check_files(const Path& folder, Loader& loader) {
  const Json expected = read_json(folder / "expected.json");
  if (folder.filename().native().starts_with("npy")) {
    for (const auto& [name, tensor] : expected.items()) {
      require_loads(Checkpoint(folder / (name + ".npy")), name, {}, read_tensor(tensor), loader);
    }
    return;
  }
  const Path index = folder / "model.safetensors.index.json";
  const Checkpoint file(exists(index) ? index : folder / "model.safetensors");
  require_names(file, expected);
  for (const auto& [name, tensor] : expected.items()) require_loads(file, name, {}, read_tensor(tensor), loader);
  if (exists(folder / "metadata.json")) {
    require_equal("metadata", Json(file.metadata()).dump(), read_json(folder / "metadata.json").dump());
  }
}

HostTensor read_hex(const Json& tensor) {
  const auto hex = tensor.at("hex").get<std::string>();
  const DType dtype = parse_dtype(tensor.at("dtype").get<std::string>());
  return HostTensor::generate(read_shape(tensor.at("shape")), dtype, [&](std::span<std::byte> bytes) {
    require_equal("hexadecimal digits", hex.size(), 2 * bytes.size());
    for (std::size_t i = 0; i < bytes.size(); ++i)
      bytes[i] = static_cast<std::byte>(std::stoi(hex.substr(2 * i, 2), nullptr, 16));
  });
}

void check_bundle(const Path& folder, Loader& loader) {
  const Json expected = read_json(folder / "expected.json");
  const Checkpoint file(folder / expected.at("prefix").get<std::string>());
  file.verify();
  require_names(file, expected.at("tensors"));
  const auto check = [&](const std::string& name, const Json& tensor) {
    if (tensor.at("dtype") == "string") {
      require_equal(name, file.info(name).foreign_dtype, "string");
      return require_refused(name, [&] { std::ignore = file.read(name); });
    }
    const HostTensor want = read_hex(tensor);
    const LoadOptions options{.dtype = want.dtype(), .slice = tensor.value("shape_and_slice", ""), .convert = false};
    require_loads(file, name, options, want, loader);
  };
  for (const auto& item : expected.at("tensors").items()) {
    require_equal(item.key(), file.info(item.key()).shape, read_shape(item.value().at("shape")));
    check(item.key(), item.value());
  }
  for (const Json& request : expected.at("requests")) check(request.at("name").get<std::string>(), request);
  for (const Json& request : expected.at("rejected_requests")) {
    require_refused(request.dump(), [&] {
      std::ignore = file.read(request.at("name").get<std::string>(),
                              {.dtype = parse_dtype(request.at("dtype").get<std::string>()),
                               .slice = request.at("shape_and_slice").get<std::string>(),
                               .convert = false});
    });
  }
}

void check_tensorflow_layout(const Json& test) {
  const auto text = test.at("layout").get<std::string>();
  const TensorFlowLayout parsed = TensorFlowLayout::parse(test.value("input", text));
  require_equal("layout", to_string(parsed), text);
  require_equal("mesh", to_string(parsed.mesh), test.at("mesh").get<std::string>());
  require_equal("mesh alone", TensorFlowMesh::parse(test.at("mesh").get<std::string>()), parsed.mesh);
  require_equal("name", parsed.mesh.name, test.at("name").get<std::string>());
  require_equal("ids", Shape(parsed.mesh.device_ids), read_shape(test.at("device_ids")));
  require_equal("local ids", Shape(parsed.mesh.local_device_ids), read_shape(test.at("local_device_ids")));
  require_equal("use_xla_spmd", parsed.mesh.use_xla_spmd, test.at("use_xla_spmd").get<bool>());
  require_equal("axes", Mesh(parsed.mesh.axes), read_mesh(test.at("axes")));
  // Irregular ids may fall on one position, which has no layout.
  if (test.at("kind") == "irregular_ids") return;
  const Shape shape = read_shape(test.at("shape"));
  const Layout layout = parsed.to_layout(shape.rank());
  if (test.at("kind") == "single_device") {
    const DeviceId device = std::stoi(text.substr(text.rfind(':') + 1));
    return require_equal("placement", layout, Layout::replicated(Mesh("", {device}), shape.rank()));
  }
  require_equal("local shape", layout.local_shape(shape, layout.mesh().devices()[0]),
                read_shape(test.at("local_shape")));

  require_equal("spec", layout, read_layout(layout.mesh(), test.at("spec")));
  require_equal("there and back", TensorFlowLayout::from(layout).to_layout(shape.rank()), layout);
  for (std::size_t i = 0; i < test.at("boxes").size(); ++i) {
    require_equal("box", layout.box_of(shape, parsed.mesh.device_ids.at(i)), read_box(test.at("boxes").at(i)));
  }
}

void check_xla_sharding(const Json& test) {
  const XlaSharding parsed = XlaSharding::parse(test.at("hlo").get<std::string>());
  require_equal("printed and parsed", XlaSharding::parse(to_string(parsed)), parsed);
  const Shape shape = read_shape(test.at("shape"));
  const auto ids = test.at("device_ids").get<std::vector<DeviceId>>();
  const auto placed = [&](const XlaSharding& sharding) {
    return sharding.to_layout(shape.rank(), static_cast<int>(ids.size()));
  };
  if (test.at("boxes").is_null()) return require_refused("a manual sharding", [&] { placed(parsed); });
  std::vector<Layout> layouts{placed(parsed), placed(XlaSharding::from(placed(parsed)))};
  if (!test.at("spec").is_null()) {
    const Layout given = read_layout(read_mesh(test.at("axes"), ids), test.at("spec"));
    layouts.insert(layouts.end(),
                   {given, placed(XlaSharding::from(given)), parsed.to_layout(shape.rank(), given.mesh())});
  }
  for (const Layout& layout : layouts) {
    for (const DeviceId device : ids) {
      const Json& box = test.at("boxes").at(device);
      const std::string what = fmt::format("device {} under {}", device, detail::describe(layout));
      require_equal(what, layout.mesh().contains(device), !box.is_null());
      if (!box.is_null()) require_equal(what, layout.box_of(shape, device), read_box(box));
    }
  }
}

}  // namespace

std::vector<Suite> file_suites(const RuntimeMaker& make_runtime, std::uint64_t seed) {
  const auto check_invalid = [](const Json& test) {
    const auto text = test.at("layout").get<std::string>();
    require_refused(test.at("why").dump(), [&] { TensorFlowLayout::parse(text); });
  };
  return {folders("files", make_runtime, seed, check_files),
          folders("tf_checkpoints", make_runtime, seed, check_bundle),
          json_lines("tf_layouts.jsonl", check_tensorflow_layout),
          json_lines("tf_layouts_invalid.jsonl", check_invalid), json_lines("xla_shardings.jsonl", check_xla_sharding)};
}

}  // namespace dtensor::conformance
