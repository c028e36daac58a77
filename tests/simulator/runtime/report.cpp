// The words of an error, and the kernel's source lines behind it.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <map>

#include "runtime.h"

namespace simulator {
namespace {

// The lines that were inlined at this address, less those that only wrap an instruction.
std::string lines_at(const char* code) {
  Dl_info library, runtime;
  if (!dladdr(code, &library) || !dladdr((void*)lines_at, &runtime) || library.dli_fbase == runtime.dli_fbase ||
      strchr(library.dli_fname, '\''))
    return "";
  const std::string command =
      text("addr2line -i -e '%s' %#tx 2>/dev/null", library.dli_fname, code - (char*)library.dli_fbase);
  FILE* const output = popen(command.c_str(), "r");
  if (!output) return "";
  std::string lines;
  for (char line[4096]; fgets(line, sizeof line, output);) {
    if (strstr(line, "/simulator/include/") || strstr(line, "/templates/arch/") || strchr(line, '?')) continue;
    const char* const slash = strrchr(line, '/');
    const char* const name = slash ? slash + 1 : line;
    lines += " < " + std::string(name, strcspn(name, " \n"));
  }
  pclose(output);
  return lines;
}

}  // namespace

std::string text(const char* format, ...) {
  char words[8192];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(words, sizeof words, format, arguments);
  va_end(arguments);
  return words;
}

std::string source_lines(const void* frame, const void* stack_end) {
  struct Frame {
    const Frame* caller;
    const char* return_address;
  };
  static std::map<const char*, std::string> known;
  std::string lines;
  for (auto* at = (const Frame*)frame; at->caller > at && at->caller + 1 <= stack_end; at = at->caller) {
    const auto [entry, is_new] = known.try_emplace(at->return_address);
    if (is_new) entry->second = lines_at(at->return_address - 1);
    lines += entry->second;
  }
  return lines.empty() ? lines : " [" + lines.substr(strlen(" < ")) + "]";
}

}  // namespace simulator
