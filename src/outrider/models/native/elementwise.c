/* A layer's element-wise steps, each in one pass over memory. `fused/elementwise.py` has them in PyTorch. */

#include <math.h>

#include "numbers.h"

#define EACH_ROW _Pragma("omp parallel for if (rows > 16)") for (count row = 0; row < rows; row++)

void normalise(count rows, count width, const stored *x, stored *unit, float *factor, double epsilon) {
    EACH_ROW {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (count i = row * width; i < (row + 1) * width; i++) squares += load(x[i]) * load(x[i]);
        float scale = factor[row] = 1 / sqrtf(squares / width + (float)epsilon);
        for (count i = row * width; i < (row + 1) * width; i++) unit[i] = store(load(x[i]) * scale);
    }
}

void normalise_backward(count rows, count width, const stored *grad, const stored *unit, const float *factor,
                        stored *total) {
    EACH_ROW {
        float along = 0, scale = factor[row];
#pragma omp simd reduction(+ : along)
        for (count i = row * width; i < (row + 1) * width; i++) along += load(grad[i]) * load(unit[i]);
        along /= width;
        for (count i = row * width; i < (row + 1) * width; i++)
            total[i] = store(load(total[i]) + (load(grad[i]) - along * load(unit[i])) * scale);
    }
}

/* `x` and `out` are [heads, rows, group, width], each with its first three strides. */
void turn(count heads, count rows, count group, count width, const stored *x, count x_head, count x_row,
          count x_member, stored *out, count out_head, count out_row, count out_member, const stored *cos,
          const stored *sin, double sign) {
    count half = width / 2;
    EACH_ROW for (count head = 0; head < heads; head++) for (count member = 0; member < group; member++) {
        const stored *from = x + head * x_head + row * x_row + member * x_member;
        stored *to = out + head * out_head + row * out_row + member * out_member;
#pragma omp simd
        for (count i = 0; i < half; i++) {
            float first = load(from[i]), second = load(from[half + i]);
            float c = load(cos[row * width + i]), s = load(sin[row * width + i]) * (float)sign;
            to[i] = store(first * c - second * s);
            to[half + i] = store(second * c + first * s);
        }
    }
}

void gate(count rows, count width, const stored *gate_and_up, stored *out) {
    EACH_ROW {
        const stored *gate = gate_and_up + 2 * row * width, *up = gate + width;
#pragma omp simd
        for (count i = 0; i < width; i++)
            out[row * width + i] = store(load(gate[i]) * load(up[i]) / (1 + exponential(-load(gate[i]))));
    }
}

void gate_backward(count rows, count width, stored *gate_and_up, stored *grad) {
    EACH_ROW {
        stored *gate = gate_and_up + 2 * row * width, *up = gate + width, *output = grad + row * width;
#pragma omp simd
        for (count i = 0; i < width; i++) {
            float g = load(gate[i]), u = load(up[i]), incoming = load(output[i]);
            float sigmoid = 1 / (1 + exponential(-g)), opened = g * sigmoid;
            gate[i] = store(incoming * u * (sigmoid + opened * (1 - sigmoid)));
            up[i] = store(incoming * opened);
            output[i] = store(opened * u);
        }
    }
}
