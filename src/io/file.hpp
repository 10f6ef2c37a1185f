// Files, with every refusal of the operating system turned into an Error that names the path.
#pragma once
#include <sys/uio.h>

#include <array>
#include <dtensor/core/error.hpp>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

namespace dtensor::detail::io {

namespace fs = std::filesystem;

/// The most that a header or an index may take, which is also the safetensors package's limit.
inline constexpr std::int64_t max_header_bytes = 100'000'000;

template <class... Args>
[[noreturn]] void throw_corrupt(const fs::path& path, fmt::format_string<Args...> fault, Args&&... args) {
  throw Error(ErrorCode::corrupt_data, "'{}' is damaged: {}. Copy it again from its source.", path.native(),
              fmt::format(fault, std::forward<Args>(args)...));
}

/// Runs `work`, and puts what `context()` returns before the message of any Error.
template <class Context, class Work>
auto with_context(const Context& context, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.code(), "{}: {}", context(), error.what());
  }
}

/// An open descriptor. Several threads may read or write through one.
class File {
 public:
  enum class Mode : std::uint8_t { read, create, share, folder };

  /// `read` refuses anything but a regular file, `create` refuses one that exists, and `share` lets several
  /// processes write one.
  File(fs::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return identity_[0]; }
  /// Size, inode and time of change: equal for two openings of the same, unmodified file.
  using Identity = std::array<std::int64_t, 3>;
  [[nodiscard]] const Identity& identity() const { return identity_; }

  /// Both throw Error if the file ends early.
  void read(std::int64_t offset, std::span<std::byte> into) const;
  void read_scattered(std::int64_t offset, std::vector<iovec> into) const;
  /// Also refuses more than `max_header_bytes`.
  [[nodiscard]] std::string read_text(std::int64_t offset, std::uint64_t length) const;

  void write(std::int64_t offset, std::span<const std::byte> bytes) const;
  void write(std::int64_t offset, std::string_view text) const { write(offset, std::as_bytes(std::span(text))); }
  /// Claims disk space ahead of the writes, where the file system can.
  void reserve(std::int64_t bytes) const;
  /// Lets the disk start on bytes just written, so that `sync` has less to wait for.
  void start_sync(std::int64_t offset, std::int64_t bytes) const;
  void sync() const;
  /// Reports the write errors that network file systems hold back until the end.
  void close();
  /// Waits until no other process holds the lock, where the file system has locks. Closing releases it.
  void lock();

 private:
  fs::path path_;
  int descriptor_;
  Identity identity_{};
  bool locked_ = false;
};

/// A file as it was when first seen. It stays open if descriptors can be spared, and so survives being replaced.
class InputFile {
 public:
  explicit InputFile(const fs::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return identity_[0]; }
  /// Throws Error if it had to be opened again and has changed.
  [[nodiscard]] std::shared_ptr<const File> open() const;

 private:
  fs::path path_;
  File::Identity identity_{};
  std::shared_ptr<const File> kept_;
};

std::string read_whole(const fs::path& path);
void write_whole(const fs::path& path, std::string_view text, bool sync);

bool is_file(const fs::path& path);
bool is_folder(const fs::path& path);
/// The folder that holds `path`; "." for a bare name.
fs::path folder_of(const fs::path& path);
/// `path`, made independent of the working directory.
fs::path anchored(const fs::path& path);
/// Sorted. A folder that does not exist has none.
std::vector<std::string> names_in(const fs::path& folder);
/// Makes `folder` and its parents. Returns whether it had to.
bool make_folder(const fs::path& folder, bool sync);
void sync_folder(const fs::path& folder);
void rename_file(const fs::path& from, const fs::path& to);
/// Hard-links, or copies where links fail.
void link_or_copy(const fs::path& from, const fs::path& to, bool sync);
/// Removes a file or an empty folder, if it can.
void discard(const fs::path& path) noexcept;

/// `name`, which `index` gave, as a path beside `index`. Throws Error if it would lead out of that folder.
fs::path sibling_of(const fs::path& index, const std::string& name);

/// `stem` + "00001-of-00003" + `suffix`.
std::string part_name(std::string_view stem, std::size_t number, std::size_t count, std::string_view suffix = "");
/// Removes the files that `part_name` would name with some count other than `count`.
void discard_stale_parts(const fs::path& folder, std::string_view stem, std::size_t count,
                         std::string_view suffix = "");

/// 16 hexadecimal digits that no other save will pick.
std::string unique_token();

}  // namespace dtensor::detail::io
