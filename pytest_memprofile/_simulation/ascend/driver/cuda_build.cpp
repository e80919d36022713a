// The part of cuda_build.py that needs C++.
#include <string>
#include <unordered_set>

using Strings = std::unordered_set<std::string>;

extern "C" {
void memprofile_remove_strings(Strings* from, const Strings* unwanted) {
  for (const std::string& each : *unwanted) from->erase(each);
}
}
