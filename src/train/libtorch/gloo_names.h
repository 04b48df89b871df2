// PyTorch's wheels lack Gloo's headers, which ProcessGroupGloo.hpp includes, so build.rs points those here.
// The process group only holds pointers to these types, so its layout does not depend on them.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace gloo {
class Context {
public:
  void setTimeout(std::chrono::milliseconds);
};

namespace transport {
class Device;
class UnboundBuffer {};
} // namespace transport

namespace rendezvous {
class Store {
public:
  virtual ~Store() = default;
  virtual void set(const std::string &, const std::vector<char> &) = 0;
  virtual std::vector<char> get(const std::string &) = 0;
  virtual void wait(const std::vector<std::string> &) = 0;
  virtual void wait(const std::vector<std::string> &, const std::chrono::milliseconds &) = 0;
};
} // namespace rendezvous
} // namespace gloo
