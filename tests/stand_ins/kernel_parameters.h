// Calls a kernel with a buffer of packed parameters. The kernel's own signature says where each one lies, so a route
// that declares others gets wrong results.
#include <cstring>
#include <tuple>

template <typename T>
static T take(const char* buffer, size_t& offset) {
  offset += -offset % sizeof(T);
  T value;
  std::memcpy(&value, buffer + offset, sizeof(T));
  offset += sizeof(T);
  return value;
}

template <typename... Parameters>
static void call(void (*kernel)(Parameters...), const char* buffer) {
  size_t offset = 0;
  std::apply(kernel, std::tuple<Parameters...>{take<Parameters>(buffer, offset)...});
}
