#include "base/text.hpp"
#include "truetile/execution.hpp"

namespace truetile {
namespace {

bool is_switched_on(const char* variable) {
  const std::string value = environment(variable).value_or("0");
  if (value != "0" && value != "1") fail(variable, " is '", value, "'; '0' and '1' are accepted");
  return value == "1";
}

Settings read_settings() {
  Settings settings;
  if (const auto value = environment("TRUETILE_2CTA")) {
    settings.two_cta = parse_two_cta(*value, "TRUETILE_2CTA");
  }
  if (settings.two_cta == TwoCta::automatic && environment("FA_DISABLE_2CTA") == "1") {
    settings.two_cta = TwoCta::off;
  }
  if (const auto value = environment("TRUETILE_KERNELS")) {
    settings.kernels = parse_kernels(*value, "TRUETILE_KERNELS");
  }
  settings.check_indices = is_switched_on("TRUETILE_CHECK_INDICES");
  settings.batch_invariant = is_switched_on("TRUETILE_BATCH_INVARIANT");
  return settings;
}

}  // namespace

TwoCta parse_two_cta(std::string_view value, std::string_view name) {
  if (value == "auto") return TwoCta::automatic;
  if (value == "on") return TwoCta::on;
  if (value == "off") return TwoCta::off;
  fail(name, " is '", value, "'; 'auto', 'on' and 'off' are accepted");
}

Kernels parse_kernels(std::string_view value, std::string_view name) {
  if (value == "auto") return Kernels::automatic;
  if (value == "portable") return Kernels::portable;
  if (value == "blackwell") return Kernels::blackwell;
  fail(name, " is '", value, "'; 'auto', 'portable' and 'blackwell' are accepted");
}

Settings Settings::from_environment() {
  static const Settings settings = read_settings();
  return settings;
}

}  // namespace truetile
