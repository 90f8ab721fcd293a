// Marks a function that Python calls through ctypes. All else in a library is hidden.
#pragma once

#define EXPORT extern "C" __attribute__((visibility("default")))
