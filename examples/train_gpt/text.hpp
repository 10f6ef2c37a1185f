// The text to learn, as bytes.
#pragma once
#include <cstdint>
#include <string>
#include <string_view>

/// A file, or the files in and below a folder in order of name, less hidden ones. Throws Error if one cannot be read,
/// or if they pass 2 GiB.
std::string read_text(const std::string& path);

/// The `length` bytes of `text` that are example `number` of a run. Successive examples spread evenly over the text.
std::string_view example_of(std::string_view text, std::uint64_t seed, std::int64_t number, std::int64_t length);

/// `bytes` as UTF-8 with no control characters but tabs and line ends.
std::string printable(std::string bytes);
