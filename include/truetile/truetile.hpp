#pragma once

#include "truetile/attention.hpp"
#include "truetile/errors.hpp"
#include "truetile/execution.hpp"
#include "truetile/merge.hpp"
#include "truetile/plan.hpp"
#include "truetile/system.hpp"
#include "truetile/tensor.hpp"
