// A weight matrix, laid out as tile.h reads it.
#pragma once

#include "kernel.h"
#include "tile.h"

// `[panel][input][PANEL]`, padded with zeros to whole chunks of inputs and whole groups of panels.
typedef struct {
    char *data;
    int64_t outputs, inputs, format;
} Panels;

#define PANEL_GROUP 2  // one row alone needs this many panels to keep the multipliers busy

INLINE int64_t bytes_per_panel(const Panels *panels) {
    return ceiling(panels->inputs, CHUNK) * CHUNK * PANEL * element_bytes(panels->format);
}
