#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace truetile {

/// The base of everything that truetile throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument is wrong. The message names it, its value and what is accepted.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The request is meaningful, but this version or this machine cannot serve it.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// Receives each warning on the thread that caused it. It must not throw or call truetile.
using WarningHandler = std::function<void(const std::string&)>;

/// Replaces the handler, which at first prints to stderr, and returns the previous one.
WarningHandler set_warning_handler(WarningHandler handler);

}  // namespace truetile
